"""The provider's includes point one way."""
import pathlib
import re
import unittest

PROVIDER = pathlib.Path(__file__).resolve().parents[2] / "provider"
BELOW_TRANSPORTS = {"support", "stats", "stream", "runtime", "transport"}
MAY_INCLUDE = {
    "support": set(),
    "stats": {"support"},
    "stream": {"support"},
    "runtime": {"support"},
    "transport": BELOW_TRANSPORTS,
    "transport/kernel": BELOW_TRANSPORTS,
    "transport/shm": BELOW_TRANSPORTS,
    "transport/rdma": BELOW_TRANSPORTS,
    "socket": BELOW_TRANSPORTS | {"transport/kernel"},
}


def layer_of(path):
    parts = path.parts[:-1]
    return "/".join(parts[:2 if parts[:1] == ("transport",) else 1])


class Tests(unittest.TestCase):
    def test_includes(self):
        sources = [path for path in PROVIDER.rglob("*.?pp") if path.parent != PROVIDER]
        self.assertEqual({layer_of(path.relative_to(PROVIDER)) for path in sources}, set(MAY_INCLUDE))
        for path in sources:
            layer = layer_of(path.relative_to(PROVIDER))
            for name in re.findall(r'#include [<"](.*)[>"]', path.read_text()):
                with self.subTest(file=str(path), includes=name):
                    top, _, rest = name.partition("/")
                    self.assertNotEqual(top, "preload")
                    if top == "provider":
                        self.assertIn(layer_of(pathlib.Path(rest)), MAY_INCLUDE[layer] | {layer})
                    elif top in ("infiniband", "rdma"):
                        self.assertEqual(layer, "transport/rdma")


if __name__ == "__main__":
    unittest.main()
