# For Mac and Windows laptops. Not tried: docs/install.md has the commands.
FROM python:3.11-bookworm
# For OpenCV, which GluonCV imports.
RUN apt-get update && apt-get install -y --no-install-recommends libgl1 && rm -rf /var/lib/apt/lists/*
ENV HVDBOOK_HOME=/opt/hvdbook
WORKDIR /work
ENTRYPOINT ["python3", "-m", "hvdbook"]
