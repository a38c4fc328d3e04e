"""Checks of etcd and of the object store."""

import os
import re
import secrets
from pathlib import Path

from sdcp.adapters.etcd import EtcdStore
from sdcp.adapters.object_store import AnswerBucket, Bucket
from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.admin.instances import Instance, is_readable
from sdcp.cluster.doctor.certificates import presented_by, report_validity
from sdcp.cluster.doctor.report import Report
from sdcp.errors import UserError
from sdcp.roles.commit_log import ALL_CLUSTERS
from sdcp.runtime.ports import STORE_SHARED, NoAnswer

_OLDEST_ETCD = [3, 4]


async def check_etcd(
    report: Report, endpoint: str, tls: TlsFiles, root: str, wait_s: float
) -> None:
    certificate = await presented_by(endpoint, tls, wait_s)
    report_validity(report, "etcd", certificate, f"the certificate of {endpoint}")
    store = EtcdStore([endpoint], tls, wait_s)
    try:
        try:
            await store.get(root)
        except NoAnswer as error:
            raise UserError(
                f"{endpoint} serves no read ({error}). Check that most members are up and reach "
                f"each other, and that it lets {tls.cert} read and write {root}."
            ) from error
        is_shared = await store.may_hold_keys_outside(ALL_CLUSTERS)
        if is_shared and all(finding.text != STORE_SHARED for finding in report.findings):
            report.add("warning", "etcd", STORE_SHARED)
        status = await store.member_status()
    except NoAnswer as error:  # With authentication on, some versions tell only the root role.
        report.add("skipped", "etcd", f"{endpoint} has a quorum, but tells no status ({error})")
        return
    finally:
        await store.close()
    if list(map(int, re.findall(r"\d+", status.version))) < _OLDEST_ETCD:
        raise UserError(f"{endpoint} is etcd {status.version}. Upgrade it to 3.4 or later.")
    size = f"{status.used_bytes / 1e6:.1f} MB in use, in a file of {status.file_bytes / 1e6:.1f} MB"
    if "NOSPACE" in status.alarms:
        raise UserError(
            f"{endpoint} is full, with {size}. Run `etcdctl defrag` on each member, or raise "
            "its --quota-backend-bytes, and then run `etcdctl alarm disarm`."
        )
    if status.alarms:
        raise UserError(f"{endpoint} has the alarm {status.alarms[0]}. See `etcdctl alarm list`.")
    report.add("ok", "etcd", f"{endpoint} has a quorum; version {status.version}; {size}")


async def check_store(report: Report, cache: Instance) -> None:
    store = cache.config.store
    if store.location and cache.config.limits.store_mb:
        await _check_location(report, cache, store.location, Bucket)
    if answers := store.answers or store.location:
        await _check_location(report, cache, answers, AnswerBucket)


async def _check_location(
    report: Report, cache: Instance, location: str, kind: type[Bucket]
) -> None:
    store = cache.config.store
    in_bucket = location.startswith("s3://")
    has_credentials = "AWS_ACCESS_KEY_ID" in os.environ or "AWS_PROFILE" in os.environ
    has_access = has_credentials and (not store.ca or is_readable(store.ca))
    if not cache.is_here and not (in_bucket and has_access):
        report.add("skipped", cache.name, f"{location} can be tried only on {cache.host}")
        return
    if in_bucket:
        bucket = kind(location, store.endpoint, cache.config.timing.call_timeout_s, store.ca)
        await _try_bucket(bucket)
    else:
        # Bucket would make the folder, as a user who may not be the cache's.
        folder = Path(location)
        nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UserError(f"Cannot write in {nearest}. Allow it, or change the [store] table.")
    report.add("ok", cache.name, f"{location} can be written")


async def _try_bucket(bucket: Bucket) -> None:
    name = f"doctor-{secrets.token_hex(8)}"  # No cache uses such a name.
    try:
        await bucket.put(name, b"trial")
        try:
            await bucket.get(name)
        finally:
            await bucket.delete(name)
    except NoAnswer as error:
        raise UserError(
            f"The store failed ({error}). Check store.endpoint and store.ca, that the bucket "
            "exists, and that the AWS_* variables here are the cache's."
        ) from error
