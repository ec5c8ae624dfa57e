services:
  tripod:
    image: tripod:0.2.0-opencl
    build:
      target: opencl
    devices:
      - /dev/dri:/dev/dri
    group_add:
      - ${RENDER_GID:?set it to the number that `stat -c %g /dev/dri/renderD128` prints}
