"""Serve opens a gRPC port in each replica on every interface, and has no setting for that."""

import ray
from ray._common.network_utils import build_address, is_localhost
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def keep_to_loopback() -> None:
    """If the Ray node is on loopback. Call it in a deployment's constructor."""
    if is_localhost(host := ray.util.get_node_ip_address()):
        place = build_address(host, 0)
        replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, place)  # type: ignore[assignment]
