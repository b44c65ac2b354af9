"""Decides which nodes become a region, and why others do not.

facts      what can be proven about each value
editing    walking and changing graphs
cleanup    rewrites that leave fewer nodes
products   one matrix product in the place of several
attention  attention, found by its structure
matcher    the notation of patterns; `catalog` has the built-in ones
steps      what a kernel makes of one node; `reserved` says which to leave to ONNX Runtime
growth     joins steps into regions that are legal (`legality`) and pay (`cost`)
planning   does so for both providers; `rewriting` puts the result into the graph
"""
