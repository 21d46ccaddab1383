# For Mac and Windows laptops. Not tried: docs/how-to/install.md has the commands.
FROM python:3.11-bookworm
ENV HVDBOOK_HOME=/opt/hvdbook
WORKDIR /work
ENTRYPOINT ["python3", "-m", "hvdbook"]
