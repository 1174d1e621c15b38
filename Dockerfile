FROM python:3.15-slim-trixie AS build
WORKDIR /source
RUN python -m venv /opt/kernova
COPY . .
# As a constraint, the lock pins every version without installing the development tools.
RUN /opt/kernova/bin/pip install --no-cache-dir --disable-pip-version-check --constraint requirements.lock .

FROM python:3.15-slim-trixie
COPY --from=build /opt/kernova /opt/kernova
RUN useradd --uid 10001 --create-home --home-dir /var/lib/kernova kernova
USER 10001
WORKDIR /var/lib/kernova
ENV PATH=/opt/kernova/bin:$PATH KERNOVA_HOME=/var/lib/kernova/data PYTHONUNBUFFERED=1
EXPOSE 8000
ENTRYPOINT ["kernova"]
CMD ["serve", "--host", "0.0.0.0"]
