"""A command on one host or several."""

import argparse
import contextlib
import os
import traceback
from collections.abc import Iterator

from jaxrlhf import cli
from jaxrlhf.errors import HostError
from jaxrlhf.log import show
from jaxrlhf.runtime import cluster, hosts, lost_hosts


@contextlib.contextmanager
def in_cluster(arguments: argparse.Namespace) -> Iterator[None]:
    """A host that fails alone ends at once: at an ordinary exit JAX waits for the others, which may wait for it."""
    cluster.join_cluster(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.join_timeout)
    if hosts.count() > 1:
        lost_hosts.filter_native_log()
    try:
        yield
    except BaseException as error:
        if hosts.is_raised_on_all(error):
            raise
        try:
            if lost_hosts.is_lost_host(error):
                lost_hosts.report_lost_host()
            elif isinstance(error, HostError):
                cli.report_error(error)
            else:
                show("Stopped." if isinstance(error, KeyboardInterrupt) else traceback.format_exc())
        finally:
            os._exit(1)
