"""Moves one request's KV cache from a prefill worker to a decode worker, a layer at a time.

The sender announces each layer when it is computed, and the receiver reads it straight into its own blocks.
So nobody writes to another's memory, and a receiver that gives up has its blocks back at once. The sender may
give up too, and reuse its blocks. That is why the bytes count only once it has confirmed that it held them.

    receiver                              sender
    {name, kind, prompt}             ->
                                     <-   {engine, layers}
    reads what is announced          <-   {ready: [[first, blocks, layers], ...]}, as often as needed
    {reading}, after each round      ->
    {done}                           ->
                                     <-   {held}

`{error}` may take the place of any message of the sender's. After `{held}` the connection is used again.
Both ends live on one event loop each, and know nothing of an inference engine.
"""

from kvferry._handoff.channel import HandoffError
from kvferry._handoff.receiver import Receiver, Ticket
from kvferry._handoff.sender import Offer, Sender

__all__ = ["HandoffError", "Offer", "Receiver", "Sender", "Ticket"]
