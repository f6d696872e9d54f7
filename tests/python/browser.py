"""Drives headless Chromium through the DevTools protocol on a pipe, which needs no driver and opens no port."""

import base64
import json
import select
import shutil
import subprocess
from pathlib import Path
from typing import Any

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PATIENCE_SECONDS = 60


class Browser:
    """One tab. `problems` collects its exceptions, and its console's errors and warnings."""

    def __init__(self, profile: Path) -> None:
        assert CHROMIUM
        # Chromium's sandbox cannot start as root, as in most containers, and the only pages are the tests' own.
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
        command = [CHROMIUM, *flags, "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        # The protocol's pipes are descriptors 3 and 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.problems: list[Any] = []
        self._unread = b""
        self._requests = 0
        self._loaded = False
        self._tab: dict[str, str] = {}
        target = self.send("Target.createTarget", url="about:blank")["targetId"]
        self._tab = self.send("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.send(f"{domain}.enable")
        self.resize(1280, 2400)

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()

    def _receive(self) -> dict[str, Any]:
        output = self._process.stdout
        while b"\0" not in self._unread:
            assert select.select([output], [], [], PATIENCE_SECONDS)[0], "Chromium does not answer"
            chunk = output.read(1 << 20)
            assert chunk, "Chromium has exited"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        event, details = message.get("method"), message.get("params", {})
        level = details.get("entry", {}).get("level") or details.get("type")
        if event == "Runtime.exceptionThrown" or level in ("error", "warning"):
            self.problems.append(details)
        self._loaded |= event == "Page.loadEventFired"
        return message

    def send(self, method: str, **params: Any) -> dict[str, Any]:
        self._requests += 1
        request = {"id": self._requests, "method": method, "params": params, **self._tab}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._requests:
            pass
        assert "error" not in message, message
        return message["result"]

    def resize(self, width: int, height: int) -> None:
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def open(self, page: Path, *, scheme: str = "light") -> None:
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._loaded = False
        self.send("Page.navigate", url=page.as_uri())
        while not self._loaded:
            self._receive()

    def evaluate(self, expression: str) -> Any:
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def read(self, selector: str, attribute: str = "textContent") -> list[Any]:
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.{attribute})")

    def drag(self, selector: str, start: float, end: float) -> None:
        """Presses and releases the mouse, at fractions of an element's width."""
        self.read(selector, "scrollIntoView({block: 'nearest'})")
        box = self.read(selector, "getBoundingClientRect().toJSON()")[0]
        for event, fraction in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            x, y = box["x"] + fraction * box["width"], box["y"] + box["height"] / 2
            self.send("Input.dispatchMouseEvent", type=event, x=x, y=y, button="left", clickCount=1)

    def click(self, selector: str) -> None:
        self.drag(selector, 0.5, 0.5)

    def type(self, selector: str, text: str) -> None:
        self.click(selector)
        self.send("Input.insertText", text=text)

    def screenshot(self) -> bytes:
        return base64.b64decode(self.send("Page.captureScreenshot")["data"])
