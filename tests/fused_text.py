"""Fused models written by hand, so that a test chooses exactly what the file holds."""

import json

from support import parse

DOMAIN = "ai.onnxfuse.0123456789abcdef"


def fused(graph, *functions, replaced=None, own=(), **initializers):
    """`ours.F` calls one of `functions`, and `user.F` one of `own`.

    `replaced` gives the metadata of fused nodes by name: text as it is, anything else as JSON.
    """
    imports = f'["": 18, "{DOMAIN}": 1, "user": 1]'
    text = graph + "".join(
        f'<domain: "{domain}", opset_import: {imports}> {body}'
        for domain, bodies in ((DOMAIN, functions), ("user", own))
        for body in bodies
    )
    model = parse(text, domains=[DOMAIN, "user"], **initializers)
    pending = [model.graph, *model.functions]
    for body in pending:
        for node in body.node:
            pending += [a.g for a in node.attribute if a.HasField("g")]
            node.domain = node.domain.replace("ours", DOMAIN)
            if node.name in (replaced or {}):
                record = replaced[node.name]
                record = record if isinstance(record, str) else json.dumps(record)
                node.metadata_props.add(key="onnxfuse.replaced", value=record)
    return model
