"""The entry point of the speculator's process. It never loads a tokenizer."""

import contextlib
import os
import signal
import traceback

from saguaro.errors import SaguaroError
from saguaro.launch.child import join_parent


def main() -> None:
    # Its group is in the terminal's background, where writing could otherwise stop it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    channel = join_parent()

    import torch

    from saguaro.launch.drafting import DraftSetup, make_ahead
    from saguaro.speculation.channel import ChannelClosed
    from saguaro.speculation.messages import Failed, ToSpeculator
    from saguaro.speculation.worker import serve

    try:
        channel.expect(DraftSetup)
        setup = channel.receive(None)
        if setup.place.cpus:
            with contextlib.suppress(OSError):  # a refusal costs speed alone
                os.sched_setaffinity(0, setup.place.cpus)
        torch.set_num_threads(setup.place.threads)
        speculator = make_ahead(setup)
        torch.set_num_threads(1)
        channel.expect(ToSpeculator)
        serve(speculator, channel)
    except ChannelClosed:
        pass
    except SaguaroError as error:
        channel.send(Failed(str(error)))
    except Exception as error:
        traceback.print_exc()
        channel.send(Failed(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main()
