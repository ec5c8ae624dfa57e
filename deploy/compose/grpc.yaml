services:
  tripod:
    ports:
      - ${LISTEN:-127.0.0.1}:8001:8001
    environment:
      TRIPOD_GRPC_PORT: "8001"
