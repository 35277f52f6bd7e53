"""`peak`: what was live at the high-water mark."""

from collections.abc import Iterator

from tracer.analysis.peak import find_peak
from tracer.analysis.view import View
from tracer.model.devices import device_name
from tracer.reports import text
from tracer.reports.context import Context, Json, site_json, site_text


class PeakReport:
    def __init__(self, view: View, limit: int) -> None:
        self._view = view
        self._limit = limit
        self._sites = view.sites
        self._peak = find_peak(view)
        self._context = Context(view)

    def json(self) -> Json:
        peak = self._peak
        return {
            "device": None if peak.device is None else device_name(peak.device),
            "bytes": peak.bytes,
            "time_ns": peak.time_ns,
            "sites": [
                site_json(self._view, site.stack) | {"bytes": site.bytes, "count": site.count} for site in peak.sites
            ],
            "other_devices": {device_name(device): size for device, size in peak.other_devices.items()},
            **self._context.json(),
        }

    def lines(self) -> Iterator[str]:
        peak = self._peak
        yield from self._context.lines()
        yield ""
        if peak.device is None or peak.time_ns is None:
            yield "Nothing was allocated."
            return
        when = text.duration(peak.time_ns - self._view.trace.start_ns)
        yield f"Peak on {device_name(peak.device)}: {text.size(peak.bytes)}, {when} into the recording."
        if any(not each.has_census and each.gap_start_ns is None for each in self._view.processes.values()):
            yield "Blocks from before the recording are missing from this, as there is no whole census."
        for device, size in peak.other_devices.items():
            yield f"{device_name(device)} peaked at {text.size(size)}; see --device {device_name(device)}."
        yield ""
        rows = []
        for site in peak.sites[: self._limit]:
            frame = self._sites.frame(site.stack)
            numbers = [text.share(site.bytes, peak.bytes), text.size(site.bytes), f"{site.count:,}"]
            rows.append([*numbers, site_text(self._sites, site.stack), (frame and frame.source) or ""])
        yield from text.table(["Share", "Bytes", "Blocks", "Site", "Source"], rows, 3)
        yield from text.more(len(peak.sites) - self._limit)
