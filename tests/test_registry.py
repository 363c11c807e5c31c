import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import modegraft as mg
from modegraft.cli import app
from modegraft.registry import registry

ADAPTER = """
    from torch import nn
    import modegraft as mg

    class Identity(mg.Adapter):
        def watch(self, tap):
            tap.after(self.host, lambda args, kwargs, output: tap.emit(mg.Latents(output)))

    @mg.hookimpl
    def modegraft_adapter(model, options):
        return Identity(model, options) if isinstance(model, nn.Linear) else None

    @mg.hookimpl
    def modegraft_methods():
        return {"echo": lambda adapter, *, word="hello": (adapter, word)}
"""

BROKEN = {
    "import fails": "import no_such_package",
    "syntax error": "def (",
    "misspelt hook": "import modegraft as mg\n@mg.hookimpl\ndef modegraft_adaptor(model): ...",
    "wrong argument": "import modegraft as mg\n@mg.hookimpl\ndef modegraft_adapter(net): ...",
    "methods raise": "import modegraft as mg\n@mg.hookimpl\ndef modegraft_methods(): 1 / 0",
    "not a mapping": "import modegraft as mg\n@mg.hookimpl\ndef modegraft_methods(): return 3",
    "adapter raises": "import modegraft as mg\n@mg.hookimpl\ndef modegraft_adapter(model): 1 / 0",
    "no adapter": "import modegraft as mg\n@mg.hookimpl\ndef modegraft_adapter(model): return 3",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a third party's distribution as pip would."""

    def install(source):
        info = tmp_path / "stranger-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stranger\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[modegraft]\nzstranger = stranger_plugin\n")
        (tmp_path / "stranger_plugin.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        registry.cache_clear()

    yield install
    sys.modules.pop("stranger_plugin", None)
    registry.cache_clear()


def test_a_strangers_adapter_is_found_inside_a_model(install):
    install(ADAPTER)
    model = nn.Sequential(nn.Tanh(), nn.Linear(3, 4))
    graft = mg.attach(model, "observability")
    model(torch.randn(8, 5, 3))
    graft.penalty().backward()
    assert model[1].weight.grad.abs().sum() > 0


def test_a_strangers_method_gets_a_built_in_adapter(install):
    install(ADAPTER)
    gru = nn.GRU(2, 3)
    adapter, word = mg.attach(gru, "echo", word="again")
    assert (adapter.host, word) == (gru, "again")


def test_annotations_may_name_what_only_a_type_checker_imports(install):
    install(
        """
        import modegraft as mg

        def echo(adapter: Unimported, *, word: Unimported = "hello"):
            return word

        @mg.hookimpl
        def modegraft_methods():
            return {"echo": echo}
        """
    )
    assert mg.attach(nn.GRU(2, 3), "echo", word="again") == "again"
    assert mg.GraftCallback("echo").method == "echo"

    class Step(nn.Linear):
        def forward(self, state: Unimported):  # noqa: F821
            return super().forward(state)

    t = torch.arange(40.0)
    values = torch.stack([torch.cos(0.3 * t), torch.sin(0.3 * t)], 1)
    torch.testing.assert_close(mg.wrap(Step(2, 2), values, t)(state=values[:1]), values[1:2])


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_named_and_skipped(install, fault):
    install(BROKEN[fault])
    gru = nn.GRU(2, 3)
    with pytest.warns(mg.ModegraftWarning, match="zstranger"):
        graft = mg.attach(gru, "observability")
    assert graft.adapter.host is gru


def test_an_unknown_model_gets_the_adapters_and_site():
    with pytest.raises(mg.InputError, match=r"Linear.*neuralop, recurrent, site, torchdyn.*site="):
        mg.attach(nn.Linear(2, 2), "observability")


def test_several_hosts_are_named_and_site_chooses():
    model = nn.ModuleDict({"first": nn.GRU(2, 3), "second": nn.GRU(3, 3)})
    with pytest.raises(mg.InputError, match="'first', 'second'"):
        mg.attach(model, "observability")
    assert mg.attach(model, "observability", site="second").adapter.host is model["second"]


def test_the_plugins_command_lists_what_each_provides():
    lines = {
        line.split()[0]: line for line in CliRunner().invoke(app, ["plugins"]).stdout.splitlines()
    }
    assert all("adapter" in lines[name] for name in ("neuralop", "recurrent", "site", "torchdyn"))
    assert "method observability, method modal" in lines["methods"]


def test_attaching_imports_no_host_and_nothing_slow():
    script = (
        "import sys, torch, modegraft; modegraft.attach(torch.nn.GRU(2, 3), 'observability');"
        "slow = {'torchdyn', 'neuralop', 'pytorch_lightning', 'matplotlib', 'pandas', 'scipy'};"
        "print(sorted(slow & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
