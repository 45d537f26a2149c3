# From the repository's root: docker build --file deploy/Dockerfile --tag rollq:0.3.0 .
FROM python:3.13.11-slim AS python

FROM python AS build
# The worker needs none. The example explorer and trainer need "[torch]".
ARG EXTRAS=""
WORKDIR /source
# All in one go, because src/rollq holds relative links to worker/, producers/ and consumers/.
COPY . .
RUN python -m venv --without-pip /opt/rollq \
    && pip --python /opt/rollq/bin/python install --no-cache-dir ".${EXTRAS}"

FROM python
RUN useradd --uid 10001 --user-group --no-create-home rollq \
    && install --directory --owner rollq --group rollq /data
COPY --from=build /opt/rollq /opt/rollq
ENV PATH="/opt/rollq/bin:$PATH" PYTHONUNBUFFERED=1
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["rollq"]
CMD ["worker"]
