ignored:
  # The base image is an argument, so neither its tag nor its packages' versions can be written here.
  - DL3006
  - DL3008
  # pip's versions come from constraints.txt, and its cache is off through the environment.
  - DL3013
  - DL3042
