"""What a gateway has stored opens whole in every later release."""

import json
from pathlib import Path

import msgspec
import pytest
from redis import Redis

from tests.support.engines.scripted import scripted_gateway
from tests.support.engines.servers import valkey
from tests.support.gateway import free_port
from tests.support.http import ADMIN_KEY
from tokenport.config.schema import ModelConfig
from tokenport.control.shared_state import state_name
from tokenport.control.stored_state import decode_state
from tokenport_adapters.errors import LoadError

FOLDER = Path(__file__).parent


def test_a_models_state_in_format_1_opens_whole_under_its_name():
    data = (FOLDER / "state-1.json").read_bytes()
    assert json.loads(msgspec.json.encode(decode_state(data))).items() >= json.loads(data).items()
    assert state_name("org/smol", ModelConfig(source="org/smol")) == "org-smol-990d82246acd"


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 2}', "of a later release"), ('{"format": 1, "lo', "damaged")]
)
def test_a_state_that_cannot_be_read_stops_the_start_and_is_kept(tmp_path, text, cause):
    with scripted_gateway(state_dir=str(tmp_path), admin_key=ADMIN_KEY) as gateway:
        gateway.admin("models/org/smol/replicas/scripted/drain").raise_for_status()
    (file,) = tmp_path.glob("*.json")
    file.write_text(text)
    with pytest.raises(LoadError, match=cause), scripted_gateway(state_dir=str(tmp_path)):
        pass
    assert file.read_text() == text


def test_a_session_in_format_1_opens_whole_and_goes_on():
    stored = json.loads((FOLDER / "session-1.json").read_text())
    with valkey(port := free_port()), Redis("127.0.0.1", port) as server:
        server.hset(stored["key"], mapping=stored["hash"])
        server.rpush(stored["traces_key"], *map(bytes.fromhex, stored["traces"]))
        with scripted_gateway(shared_limits={"url": f"redis://127.0.0.1:{port}"}) as gateway:
            assert gateway.http.get("/sessions/kept/traces").json()["data"] == stored["expected"]
            gateway.post("/sessions/kept/v1/chat/completions", messages=stored["next_messages"])
            (trajectory,) = gateway.http.get("/sessions/kept/trajectories").json()["data"]
            assert len(trajectory["spans"]) == 3
