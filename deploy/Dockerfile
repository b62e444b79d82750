# Kilter's image: the operator, every role of a job, and the programs of Paddle's Kubernetes jobs.
# From the top of the repository:  docker build -f deploy/Dockerfile -t IMAGE .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
WORKDIR /src
COPY scripts/packages scripts/
RUN scripts/packages build deb && apt-get install -qq -y --no-install-recommends make
COPY . .
RUN make deb CMAKE_FLAGS=-DKILTER_TESTS=OFF

FROM ${BASE}
# etcd is for the sidecar of Paddle's master; Kilter's own jobs need none.
RUN --mount=type=bind,from=build,source=/src/dist,target=/dist \
    apt-get update -qq && \
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        /dist/*.deb ca-certificates etcd-server python3-numpy python-is-python3 && \
    rm -rf /var/lib/apt/lists/*
COPY python/kilter /usr/lib/python3/dist-packages/kilter
# The old scripts' paths come last. A pod that is not root must be able to reach /root/k8s_tools.py.
RUN native=/usr/lib/python3/dist-packages/kilter/native && mkdir $native && \
    ln -s /usr/bin/kilter $(dpkg -L kilter | grep '/libkilter.so.1$') $native && \
    for name in master pserver paddle_k8s tf_k8s k8s_tools; do ln -s kilter /usr/bin/$name; done && \
    cp /usr/libexec/kilter/paddle/k8s_tools.py /root && chmod 755 /root
# There is no USER, since Paddle's scripts write to /. The chart's and the operator's pods choose user 65532.
CMD ["kilter", "--help"]
