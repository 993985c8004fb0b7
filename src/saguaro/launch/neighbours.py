"""What a start asks of the other models that share its server. By default there are none."""

from contextlib import AbstractContextManager, nullcontext

from saguaro.checkpoints.encoders import EncoderFiles
from saguaro.launch.resolve import Resolved


class Neighbours:
    def make_room(self, resolved: Resolved) -> Resolved:
        """Returns once there is memory for the model. Its settings may then hold it to its share."""
        return resolved

    def make_room_for_encoder(self, files: EncoderFiles) -> None:
        return

    def turn(self) -> AbstractContextManager[object]:
        """Inside it, no other model computes."""
        return nullcontext()


ALONE = Neighbours()
