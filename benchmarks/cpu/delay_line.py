"""A TCP relay on loopback that holds every byte back, for half a round trip each way."""

import contextlib
import queue
import socket
import threading
import time


class DelayLine:
    def __init__(self, address: str, round_trip_s: float = 0.0) -> None:
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        self.round_trip_s, self.carried = round_trip_s, bytearray()
        self._far, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection(self._far, 2) as far:
            far.settimeout(None)
            threads = []
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                for job, link in ((self._read, source), (self._write, sink)):
                    threads.append(threading.Thread(target=job, args=[link, held], daemon=True))
                    threads[-1].start()
            for thread in threads:
                thread.join()

    def _read(self, source: socket.socket, held: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.carried += data
                held.put((time.monotonic() + self.round_trip_s / 2, data))
        held.put((0, b""))

    def _write(self, sink: socket.socket, held: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            while (item := held.get())[1]:
                time.sleep(max(0, item[0] - time.monotonic()))
                sink.sendall(item[1])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
