"""The entry point of a tensor-parallel rank that rank 0 has started."""

from saguaro.launch.child import join_parent


def main() -> None:
    channel = join_parent()

    import torch

    from saguaro.launch.ranks import Invitation, follow

    torch.set_num_threads(1)
    channel.expect(Invitation)
    invitation = channel.receive(None)
    channel.send(True)
    follow(invitation.settings, invitation.info, invitation.port)


if __name__ == "__main__":
    main()
