"""Measures time to first token: of modelled servers with real transfers, of real vLLM, or of any endpoint."""
