"""The dashboard on a blank page, fed from this process. It needs no JupyterLab and no kernel."""

from base64 import b64encode
from contextlib import contextmanager

from scalewidget.views.bundle import read_static
from scalewidget.views.feed import Feed

_START = """async ({script, css, worker}) => {
    document.head.append(Object.assign(document.createElement("style"), {textContent: css}));
    const app = await import(URL.createObjectURL(new Blob([script], {type: "text/javascript"})));
    app.provideAssets(async () => worker);
    const store = new app.Store();
    let receiver, unmount, seq = 0;
    window.stage = {
        store,
        send(encoded) {
            const bytes = (text) => Uint8Array.from(atob(text), (one) => one.charCodeAt(0));
            receiver.increment({seq: ++seq, frames: encoded.map(bytes)});
            store.show(receiver.run);
        },
        mount(encoded) {
            unmount?.();
            [receiver, seq] = [new app.Receiver(), 0];
            this.send(encoded);
            unmount = app.mount(document.body, store);
        },
    };
}"""

#: Keeps each canvas's texts since it was last cleared, with where they were drawn, in CSS pixels.
_KEEP_TEXTS = """() => {
    const context = CanvasRenderingContext2D.prototype, {fillText, clearRect} = context;
    context.clearRect = function (...box) {
        this.canvas.texts = [];
        clearRect.apply(this, box);
    };
    context.fillText = function (text, x, y) {
        this.canvas.texts?.push({text: String(text), x, y, align: this.textAlign});
        fillText.call(this, text, x, y);
    };
}"""


class Stage:
    def __init__(self, page, data, findings):
        self.page, self._new_feed = page, lambda: Feed(data, findings)
        self.widget = page.locator(".scalewidget")
        page.evaluate(_KEEP_TEXTS)
        files = {"script": "app.js", "css": "app.css", "worker": "graph-worker.js"}
        page.evaluate(_START, {key: read_static(name).decode() for key, name in files.items()})
        self.mount()

    def mount(self):
        """A new view and a new snapshot. What the user has chosen stays."""
        self._feed = self._new_feed()
        self._call("mount", self._feed.snapshot())

    def update(self):
        self._call("send", self._feed.increment())

    def set(self, **signals):
        for name, value in signals.items():
            self.page.evaluate(
                "([name, value]) => { stage.store[name].value = value }", [name, value]
            )
        self.frames()

    def frames(self, count=4):
        script = "async (count) => { while (count--) await new Promise(requestAnimationFrame) }"
        self.page.evaluate(script, count)

    def texts(self, part):
        """What is written on the canvas inside an element."""
        part.scroll_into_view_if_needed()
        part.locator("canvas").wait_for()
        self.frames()
        return part.locator("canvas").evaluate("(canvas) => canvas.texts")

    def _call(self, method, frames):
        encoded = [b64encode(frame).decode() for frame in frames]
        self.page.evaluate(f"(frames) => stage.{method}(frames)", encoded)


@contextmanager
def staged(browser, data, findings=list, width=1400, height=1000):
    viewport = {"width": width, "height": height}
    with browser.new_context(viewport=viewport, reduced_motion="reduce", offline=True) as context:
        page, errors = context.new_page(), []
        page.on("console", lambda note: note.type == "error" and errors.append(note.text))
        page.on("pageerror", lambda error: errors.append(error.message))
        yield Stage(page, data, findings)
        assert errors == []
