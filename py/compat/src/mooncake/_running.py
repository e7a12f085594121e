"""An engine that has been initialized: the native one, and the names by which it and its peers go."""

from kvferry import _native
from mooncake import _metadata, _names, _settings


class InnerTransferEngine:
    """An opaque handle for the `engine` argument of a store's `setup`."""

    def __init__(self, name: str, metadata_server: str, protocol: str, devices: str) -> None:
        _settings.note_environment()
        _settings.note_protocol(protocol)
        self._protocol, self._devices = protocol, devices
        server = _metadata.connect(metadata_server)
        host, port = _native.parse_address(name) if server is None else _names.place_of(name)
        self._core = _settings.listen(host, port, _settings.ENGINE_PORTS, self._start)
        try:
            self._names = None if server is None else _names.Names(server, self._core, name)
        except BaseException:
            self._core.close()
            raise

    def _start(self, address: str) -> _native.Engine:
        return _native.Engine(address)

    def _address_of(self, peer: str) -> str:
        return peer if self._names is None else self._names.resolve(peer)

    def _doubt(self, peer: str) -> None:
        if self._names is not None:
            self._names.doubt(peer)
