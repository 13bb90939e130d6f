"""Rotation, compression and retention, and what `verify` makes of each."""

import asyncio
import gzip
import json
import re
import shutil
import time
from datetime import timedelta

import pytest
from sqlalchemy import delete, select, update

from gateway.audit import batches
from gateway.audit import log as log_module
from gateway.audit.upkeep import Upkeep
from gateway.config.audit import Keeping
from gateway.config.loading import load
from gateway.config.problems import PolicyError
from gateway.crowd import crowd
from gateway.store.database import StoreError
from gateway.store.tables import audit_chains
from tests.support.outside import ROOT
from tests.support.running import eventually

DAY = 86_400
RECORDS = [{"event": "e", "n": n} for n in range(3)]


@pytest.fixture
async def running(site, monkeypatch):
    """A log that is tended as in a gateway, and rotates at its third record."""
    monkeypatch.setattr(log_module, "INTERVAL", 0.01)
    log = site.open()
    log.adopt(Keeping(rotate_at=300))
    task = asyncio.create_task(log.run())
    yield log
    task.cancel()
    await asyncio.wait([task])
    log.close()


async def tidy(site, days_later, **keeping):
    notes = []
    upkeep = Upkeep(site.state, site.secret, site.database, notes.append)
    for job in (upkeep.delete, upkeep.compress):
        await job(Keeping(**keeping), time.time() + days_later * DAY)
    return notes


def names(site):
    return sorted(path.name for path in (site.state / "audit").iterdir())


def statuses(report):
    return [chain["status"] for chain in report["chains"]]


async def verify(gateway, *words):
    return json.loads((await gateway.cli("audit", "verify", "--json", *words)).stdout)


async def test_by_default_old_files_are_compressed_whole_and_never_deleted(site):
    file = site.record(*RECORDS)
    before, in_use = file.read_bytes(), site.open()
    in_use.write(RECORDS[0])
    await tidy(site, 0)
    assert file.exists()
    assert await tidy(site, 10_000) == []
    packed = file.with_suffix(".jsonl.gz")
    assert names(site) == [packed.name, site.files()[0].name]
    assert gzip.decompress(packed.read_bytes()) == before and packed.stat().st_mode & 0o777 == 0o600
    assert statuses(site.verify()) == ["closed", "open"]
    assert [record["n"] for record in site.read("search", "--since", "1h")] == [0, 1, 2, 0]
    in_use.close()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda data: gzip.compress(gzip.decompress(data).replace(b'"n":1', b'"n":7')), ("edited", 2)),
        (lambda data: data[:-12], ("corrupt", None)),
        (lambda data: data[:4] + b"\1\0\0\0" + data[8:], ("backdated", None)),
    ],
)
async def test_a_change_to_a_compressed_file_shows(site, change, fault):
    packed = site.record(*RECORDS).with_suffix(".jsonl.gz")
    await tidy(site, 1)
    packed.write_bytes(change(packed.read_bytes()))
    assert site.faults() == [fault]


async def test_retention_is_told_from_an_intruder(site):
    old, torn, edited, stolen = (site.record(*RECORDS) for _ in range(4))
    reopened = site.open()
    reopened.write(RECORDS[0])
    with site.files()[-1].open("ab") as crashed:
        crashed.write(b'{"time":"20')
    reopened.close()
    edited.write_bytes(edited.read_bytes().replace(b'"n":2', b'"n":3'))
    stolen.unlink()
    kept = old.read_bytes()
    assert await tidy(site, 89, delete_after=90 * DAY) == []
    notes = await tidy(site, 91, delete_after=90 * DAY)
    assert [note["count"] for note in notes] == [3, 3, 1, 1] and notes[1]["file"] == torn.name + ".gz"
    assert names(site) == [edited.name + ".gz"]
    assert statuses(site.verify()) == ["deleted", "deleted", "broken", "broken", "deleted", "deleted"]
    assert "Deleted by retention: 4 files" in site.audit("verify").stdout
    assert [cause for cause, _ in site.faults("--since", "1h")].count("expired") == 4

    # Its proof of deletion does not serve for another file, and a file that comes back from a backup is checked.
    grave = select(audit_chains.c.seal).where(audit_chains.c.chain == old.stem).scalar_subquery()
    forged = update(audit_chains).where(audit_chains.c.chain == stolen.stem).values(seal=grave)
    site.database.transact(lambda db: db.execute(forged))
    old.write_bytes(kept.partition(b"\n")[0] + b"\n")
    assert site.faults() == [("cut", 2), ("edited", 3), ("missing", None)]


async def test_a_file_that_cannot_be_opened_does_not_stop_retention(site, caplog):
    # A folder, since no permission stops root.
    site.record(*RECORDS).with_name("0.jsonl").mkdir()
    await tidy(site, 2, delete_after=DAY)
    assert names(site) == ["0.jsonl"]
    assert caplog.text.count("0.jsonl is neither compressed nor deleted") == 1


async def test_a_rotated_file_cannot_vanish_with_its_checkpoint(site, running):
    for record in RECORDS:
        running.write(record)
    await eventually(lambda: len(site.files()) == 2 and site.files()[1].stat().st_size)
    running.close()
    first = site.files()[0]
    assert statuses(site.verify()) == ["closed", "closed"]
    first.unlink()
    site.database.transact(lambda db: db.execute(delete(audit_chains).where(audit_chains.c.chain == first.stem)))
    assert site.faults() == [("missing", None)]


async def test_a_state_folder_that_is_emptied_under_a_replica_does_not_pass_for_anothers(replicas):
    (gateway,) = await replicas(1)
    (name,) = (path.name for path in gateway.state.glob("audit/*"))
    gateway.state.rename(gateway.folder / "taken")
    await eventually(lambda: gateway.records("audit.restarted"))
    assert f"{name}: the file was deleted" in (await gateway.cli("audit", "verify")).stderr


async def test_a_file_ends_with_its_day(site, running):
    running.adopt(Keeping())
    running._chains.current.started -= timedelta(days=1)
    for record in RECORDS:
        running.write(record)
    await eventually(lambda: len(site.files()) == 2 and b"audit.rotated" in site.files()[1].read_bytes())


async def test_the_log_goes_on_while_the_database_is_away(site, running, monkeypatch):
    attempts = []

    def away(_):
        attempts.append(1)
        raise StoreError("The database is away.")

    with monkeypatch.context() as patch:
        patch.setattr(site.database, "transact", away)
        site.files()[0].unlink()
        await eventually(lambda: site.files() and site.files()[0].stat().st_size)
        for record in RECORDS:
            running.write(record)
        attempts.clear()
        await eventually(lambda: len(attempts) > 3)
    await eventually(lambda: b"audit.rotated" in site.files()[-1].read_bytes())
    running.close()
    assert statuses(site.verify()) == ["broken", "closed", "closed"]


@pytest.mark.parametrize("layout", ["own folders", "one folder"])
async def test_replicas_rotate_compress_and_delete_under_traffic(replicas, postgres, mocks, tmp_path, layout):
    mock = (await mocks()).tool("t")
    shared = {"state": str(tmp_path / "state")} if layout == "one folder" else {}
    audit = {"rotate_at": "1KB", "compress_after": "1s"}
    one, two = both = await replicas(servers={"s": mock.spec()}, audit=audit, **shared)
    if shared:
        one.state = two.state = tmp_path / "state"
    wires = [await gateway.wire() for gateway in both]

    async def all_compress(least):
        for wire in wires:
            assert not (await wire.call("t")).result.get("isError")
        await asyncio.sleep(0.1)
        return all(len(list(gateway.state.glob("audit/*.gz"))) >= least for gateway in both)

    await eventually(lambda: all_compress(1))
    await asyncio.to_thread(postgres.stop)
    try:
        await eventually(lambda: _after(all_compress(0), "Cannot checkpoint" in one.log))
    finally:
        await asyncio.to_thread(postgres.start)
    more = len(list(one.state.glob("audit/*"))) + 1
    await eventually(lambda: all_compress(more), 60)
    found = [await each.cli("audit", "search", "--event", "call.decided") for each in both[: 1 if shared else 2]]
    assert sum(len(each.stdout.splitlines()) for each in found) == len(mock.calls)

    for gateway in both:
        gateway.write(audit=audit | {"delete_after": "1s"})
    await eventually(lambda: not any(list(gateway.state.glob("audit/*.gz")) for gateway in both))
    for gateway in both:
        await gateway.stop()
    report = await verify(one)
    assert report["ok"] and "deleted" in statuses(report)
    assert ("elsewhere" in statuses(report)) == (not shared)
    if not shared:
        assert "in 1 other state folder" in (await one.cli("audit", "verify")).stdout
        assert not (await verify(one, "--all"))["ok"]
        shutil.copytree(two.state / "audit", one.state / "audit", dirs_exist_ok=True)
        assert (await verify(one, "--all"))["ok"]
    shutil.rmtree(one.state / "audit")
    assert {chain["cause"] for chain in (await verify(one))["chains"]} == {None, "missing"}


async def _after(work, value):
    await work
    return value


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", Keeping(64_000_000, 3600, float("inf"), False)),
        ("rotate_at: 1.5 MiB, delete_after: 7 Years", Keeping(1.5 * 2**20, delete_after=7 * 366 * DAY)),
        ("compress_after: Never, stdout: yes", Keeping(compress_after=float("inf"), stdout=True)),
        ("delete_after: 90", "90d"),
        ("delete_after: 6m", "90d"),
        ("delete_after: 0d", "zero"),
        ("rotate_at: 64", "64MB"),
    ],
)
def test_settings_are_read_or_refused(site, settings, expected):
    site.policy.write_text(f"version: 1\naudit: {{{settings}}}\n")
    if isinstance(expected, Keeping):
        assert load(site.policy).keeping == expected
    else:
        with pytest.raises(PolicyError, match=expected):
            load(site.policy)


def test_the_manuals_examples_load(site):
    revealing, keeping = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "audit.md").read_text(), re.DOTALL)
    site.policy.write_text(f"version: 1\nservers: {{billing: {{command: cat}}}}\n{revealing}")
    assert load(site.policy).reveal.rules
    site.policy.write_text(f"version: 1\n{keeping}")
    assert load(site.policy).keeping == Keeping(delete_after=90 * DAY, stdout=True)


def test_an_included_file_cannot_shorten_retention(site):
    site.policy.write_text("version: 1\ninclude: team.yaml\n")
    site.policy.with_name("team.yaml").write_text("audit: {delete_after: 1s}\n")
    with pytest.raises(PolicyError, match="cannot set delete_after"):
        load(site.policy)


async def test_a_new_file_begins_with_its_link_though_records_are_waiting(site, running, monkeypatch):
    monkeypatch.setattr(crowd, "is_dense", True)
    async with asyncio.timeout(20):
        while len(site.files()) < 2 or not site.files()[1].stat().st_size:
            await batches.write(running, {"event": "x"})
    assert json.loads(site.files()[1].read_text().partition("\n")[0])["event"] == "audit.rotated"


async def test_records_that_share_a_write_keep_their_order(site, running, monkeypatch):
    async def note(n):
        batches.note(running, {"event": "x", "n": n})

    async def alone(n):
        running.write({"event": "x", "n": n})

    def write(n):
        return batches.write(running, {"event": "x", "n": n})

    monkeypatch.setattr(crowd, "is_dense", True)
    await asyncio.gather(*(way(n) for n, way in enumerate([write, note, write, alone, note, write])))
    assert [record["n"] for record in site.read("search") if "n" in record] == list(range(6))
