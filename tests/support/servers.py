"""`tercet serve` on a project."""

import subprocess

import tercet
from support.projects import wait_for


def serve(project, *overrides, **client_options):
    """Returns a client, once the server is ready."""
    launcher = project.launch("serve", "config.yaml", "steps=null", *overrides)
    wait_for(lambda: (project.run_dir / "services.json").exists() or launcher.poll() is not None, "the services")
    assert launcher.poll() is None, launcher.stdout.read()
    client = tercet.Client(project.services("http")[0]["address"], **client_options)
    client.wait_for_version(0, timeout_s=90)
    return client


def ask(client, text="what is 1 + 1?", **options):
    options.setdefault("messages", [{"role": "user", "content": text}])
    options["extra_body"] = {"return_token_ids": True} | options.get("extra_body", {})
    return client.chat.completions.create(model="any", **options)


def per_engine(client, name):
    return [value for key, value in sorted(client.metrics().items()) if key.endswith(f"/{name}")]


def make_certificate(folder):
    certificate, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=tercet"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    return certificate, key
