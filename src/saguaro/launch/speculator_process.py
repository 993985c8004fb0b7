"""The entry point of the speculator's process. It loads a tokenizer only if a grammar comes."""

import contextlib
import os
import signal
import sys

from saguaro.launch.child import join_parent


def main() -> None:
    # Its group is in the terminal's background, where writing could otherwise stop it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    channel = join_parent()

    from saguaro.launch.drafting import DraftSetup, make_ahead
    from saguaro.transport.messages import ToSpeculator
    from saguaro.transport.worker import reporting_failure, serve

    with reporting_failure(channel):
        channel.expect(DraftSetup)
        setup = channel.receive(None)
        if setup.placement.cpus:
            with contextlib.suppress(OSError):  # a refusal costs speed alone
                os.sched_setaffinity(0, setup.placement.cpus)
        # It sizes the pool of torch, which a warm start on a CPU never imports.
        os.environ["OMP_NUM_THREADS"] = str(setup.placement.threads)
        speculator = make_ahead(setup)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        channel.expect(ToSpeculator)
        serve(speculator, channel)


if __name__ == "__main__":
    main()
