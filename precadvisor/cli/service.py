"""`precadvisor serve`, `service` and `labels`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from precadvisor.api.advising import advise_here
from precadvisor.cli.output import JsonFlag, print_json
from precadvisor.core.errors import BadInput
from precadvisor.core.version import __version__
from precadvisor.daemon import DEFAULT_HOST, DEFAULT_PORT
from precadvisor.trials.machine import Machine, Policy

_Host = Annotated[
    str, typer.Option("--host", metavar="HOST", help="Beyond loopback, a token and TLS are required.")
]
_TlsElsewhere = Annotated[
    bool,
    typer.Option("--tls-elsewhere", help="Allow plain HTTP: a proxy, a service mesh or a VPN encrypts it."),
]
_Port = Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The daemon's port.")]

service = typer.Typer(help="Print what runs the daemon under systemd or Kubernetes.", rich_markup_mode=None)


def serve(
    host: _Host = DEFAULT_HOST,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = DEFAULT_PORT,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the bearer token. Default: PRECADVISOR_TOKEN.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its private key, unless that file holds it too.")
    ] = None,
    tls_elsewhere: _TlsElsewhere = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Another name for this machine, or *.lab.example; repeatable."),
    ] = None,
    labels_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep node-feature-discovery labels there.")
    ] = None,
) -> None:
    """Answer over HTTP, with a status page and Prometheus metrics."""
    from precadvisor.daemon import server

    tls = server.Tls(tls_cert, tls_key, tls_elsewhere)
    server.serve(host.strip().strip("[]"), port, token_file, tls, allow_host or (), labels_file)


@service.callback(invoke_without_command=True)
def _ask_which(context: typer.Context) -> None:
    """Raise `BadInput` if neither systemd nor kubernetes is named."""
    if context.invoked_subcommand is None:
        raise BadInput("say what is to run the daemon; choose from systemd, kubernetes")


@service.command()
def systemd(
    host: _Host = DEFAULT_HOST, port: _Port = DEFAULT_PORT, tls_elsewhere: _TlsElsewhere = False
) -> None:
    """Print a hardened unit for this installation."""
    from precadvisor.daemon.deploy import systemd_unit

    if os.name == "nt":
        raise BadInput("Windows has no systemd; docs/service.md says how to run the daemon as a service")
    print(systemd_unit(host, port, tls_elsewhere=tls_elsewhere), end="")


@service.command()
def kubernetes(
    image: Annotated[
        str, typer.Option("--image", metavar="IMAGE", help="The image that you built.")
    ] = f"localhost/precadvisor:{__version__}",
    port: _Port = DEFAULT_PORT,
    runtime_class: Annotated[
        str, typer.Option(metavar="NAME", help="Give none where NVIDIA's runtime is the nodes' default.")
    ] = "nvidia",
    tls_elsewhere: _TlsElsewhere = False,
) -> None:
    """Print a DaemonSet that takes no GPU away from jobs."""
    from precadvisor.daemon.deploy import kubernetes_manifest

    runtime = None if runtime_class.lower() == "none" else runtime_class
    print(kubernetes_manifest(image, port, runtime, tls_elsewhere=tls_elsewhere), end="")


def labels(
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replace this file, atomically, instead of printing.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print this machine's labels for node-feature-discovery. Only an idle GPU is measured."""
    from precadvisor.daemon.labels import feature_file, label_question, labels_of, write_labels
    from precadvisor.daemon.policy import object_unless_idle

    question = label_question()
    with closing(Machine(question.timeout, policy=Policy(object_unless_idle))) as machine:
        found = labels_of(advise_here(machine, question))
    if output:
        write_labels(output, found)
    if as_json:
        print_json({"labels": found})
    elif not output:
        print(feature_file(found), end="")
