"""Measures time to first token: of modelled servers with real transfers, of real vLLM, or of any endpoint."""

#: TCP for both libraries. With its defaults, Mooncake refuses one request's pieces and gives up after 30 s.
OVER_TCP = {
    "KVFERRY_TRANSPORT": "tcp",
    "MC_FORCE_TCP": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TRANSFER_TIMEOUT": "300",
}
