import subprocess
import sys
from pathlib import Path

from google.protobuf import descriptor_pb2

from headrace.app.rpc.proto import sessions_pb2, sessions_pb2_grpc

ROOT = Path(__file__).parents[2]


def without_json_names(messages):
    for message in messages:
        without_json_names(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")


def test_the_stubs_match_the_proto(tmp_path):
    """Descriptors are compared, not text, which changes with the generator's version."""
    compiled = tmp_path / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{compiled}"]
    subprocess.run([*protoc, "headrace/app/rpc/proto/sessions.proto"], cwd=ROOT, check=True)
    (source,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    without_json_names(source.message_type)

    stubs = descriptor_pb2.FileDescriptorProto.FromString(sessions_pb2.DESCRIPTOR.serialized_pb)
    assert stubs == source, "run `make stubs`"
    served = {name for name in vars(sessions_pb2_grpc.SessionsServicer) if name[0].isupper()}
    assert served == {method.name for method in source.service[0].method}
