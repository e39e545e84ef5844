"""Turning a model into graphs for ``optimize``, and making sure that they are the same model.

A call is flattened (``nests``) into leaves: the tensors and plain values in its arguments, and in
the model's state. The state is whatever a call changes (``state``). ``export`` traces one call on
a copy of the model (``copies``), and ``functional`` moves its writes to the end of the graph.

A graph holds only for some calls, which its ``signature`` recognizes. So a model becomes one or
more graphs, each a ``variant``: the first call of a stream may need its own, and so may a batch of
1. ``rehearsal`` finds them by making the calls of ``trials``, and ``agreement`` compares the
results with the model's. A ``journal`` undoes what those calls write.

A variant also keeps its graph as a ``listing``, so that it can be made again: when a saved module
loads, or with other ``weights``. ``facade`` has what else the result shows of the model, and
``exported`` takes an ``ExportedProgram`` in the model's place.
"""
