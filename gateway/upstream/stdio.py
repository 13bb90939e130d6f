"""A server as a child process, one message a line."""

import asyncio
import contextlib
import logging
import os
import shutil
from collections import deque
from pathlib import Path
from typing import cast

from gateway.config.policy import Launch
from gateway.crowd import crowd
from gateway.protocol.jsonrpc import MAX_MESSAGE_BYTES, Json
from gateway.text import clip
from gateway.upstream import sandbox
from gateway.upstream.failures import NotSent, Unanswered
from gateway.upstream.pacing import Lines, Paced, Skimmed
from gateway.upstream.processes import ProcessGroups
from gateway.upstream.transport import Exchange, Receiver, Transport

log = logging.getLogger("gateway.servers")

_INHERITED = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TERM", "USER")


class Stdio(Transport, asyncio.SubprocessProtocol):
    def __init__(self, server: str, launch: Launch, groups: ProcessGroups, hidden: list[Path]) -> None:
        self._server, self._launch, self._groups, self._hidden = server, launch, groups, hidden
        self._output = Lines(MAX_MESSAGE_BYTES)
        self._tail: deque[str] = deque(maxlen=10)
        self._unwritten: list[bytes] = []
        self._exited = asyncio.Event()
        self._process: asyncio.SubprocessTransport | None = None
        self._folder: str | None = None

    async def open(self, receiver: Receiver) -> None:
        self._receiver, launch = receiver, self._launch
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | dict(launch.env)
        program = shutil.which(launch.command, path=env.get("PATH"))
        if program is None:
            raise NotSent("could not be started", detail=f"{launch.command} is not an executable file")
        command = [program, *launch.args]
        try:
            if launch.sandbox:
                command = sandbox.confine(launch.sandbox, command, launch.cwd, self._hidden)
            self._folder = None if launch.cwd else self._groups.new_folder()
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *command, env=env, cwd=launch.cwd or self._folder, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise NotSent("could not be started", detail=str(error)) from error

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        output, errors = (cast(asyncio.ReadTransport, self._process.get_pipe_transport(fd)) for fd in (1, 2))
        self._messages = Paced(output, self._message)
        self._remarks = Skimmed(errors, self._remark)
        self._groups.add(self._process.get_pid())

    async def send(self, data: bytes, exchange: Exchange | None = None, headers: Json | None = None) -> None:
        if self._input.is_closing():
            # A request learns why from the exit that follows.
            asyncio.get_running_loop().call_later(0.2, self._report_end)
        elif self._input.get_write_buffer_size() > MAX_MESSAGE_BYTES:
            raise NotSent("is not reading its input")
        else:
            self._unwritten += data, b"\n"
            if not crowd.is_dense:
                self._write()
            elif len(self._unwritten) == 2:
                crowd.afterwards(self._write)
            if exchange:
                self._messages.expect_response()

    def _write(self) -> None:
        """One system call for all that a crowd has to say."""
        lines, self._unwritten = self._unwritten, []
        if lines and not self._input.is_closing():
            self._input.writelines(lines)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 1:
            self._messages.feed(self._output.feed(data))
        else:
            self._remarks.feed(data)

    def _message(self, line: bytes, whole: bool) -> None:
        if not whole:
            self._receiver.unreadable(line, f"over {MAX_MESSAGE_BYTES >> 20} MiB long")
        elif line and not line.isspace():
            self._receiver.receive(line)

    def _remark(self, line: str) -> None:
        if text := self._receiver.scrub(line.rstrip()):
            self._tail.append(clip(text, 500))
            log.info("%s: %s", self._server, self._tail[-1])

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 2:
            self.pipe_data_received(2, b"\n")
        elif fd == 1:
            asyncio.get_running_loop().call_later(0.05, self._report_end)

    def process_exited(self) -> None:
        self._exited.set()
        if self._process:
            self._messages.hurry()
            self._remarks.hurry()
        # Its last words may still be in the pipes, and a grandchild can hold those open for ever.
        asyncio.get_running_loop().call_later(0.05, self._report_end)

    def _report_end(self) -> None:
        code = self._process.get_returncode() if self._process else None
        what = "closed its connection" if code is None else f"exited with status {code}"
        self._receiver.lost(Unanswered(what, detail="\n".join(self._tail)))

    async def close(self) -> None:
        if self._process:
            self._write()
            self._input.close()
            await self._groups.end(self._process.get_pid(), self._exited)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), 1)
            self._process.close()
        if self._folder:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
