"""A stand-in for VS Code and Colab: the real loader in a sandboxed frame under a content policy.

The widget lives in this process. Its messages reach the frame when `pump` is called.
"""

import json
from base64 import b64encode
from html import escape

from ipywidgets.widgets.widget import _put_buffers

#: VS Code's sandbox for outputs, less `allow-same-origin`, so that there is no storage either.
SANDBOX = "allow-scripts allow-downloads allow-forms allow-pointer-lock"
#: What VS Code's style sheet for outputs does to tables, and its dark theme.
_STYLE = """:root {--vscode-editor-background: #1f1f1f; --vscode-editor-foreground: #ccc}
body {background: #1f1f1f} tr {text-align: right} tr:nth-child(even), thead {background: gray}"""

#: The part of a widget manager that anywidget's modules see.
_HOST = """
const revive = (key, value) => value?.base64
    ? new DataView(Uint8Array.from(atob(value.base64), (one) => one.charCodeAt(0)).buffer) : value;
window.outbox = [];
window.show = async (text) => {
    const {state, others} = JSON.parse(text, revive), events = new EventTarget(), unsaved = {};
    const emit = (name, ...detail) => events.dispatchEvent(new CustomEvent(name, {detail}));
    const set = (key, value) => { state[key] = value; emit(`change:${key}`); };
    const model = {
        get: (key) => state[key],
        set: (key, value) => set(key, unsaved[key] = value),
        on: (name, listener) => events.addEventListener(name, ({detail}) => listener(...detail)),
        send: (content) => outbox.push({method: "custom", content}),
        save_changes() {
            outbox.push({method: "update", state: {...unsaved}});
            for (const key in unsaved) delete unsaved[key];
        },
        widget_manager: {async get_model(id) {
            if (!others[id]) throw new Error("not found");
            return {get: (key) => others[id][key]};
        }},
    };
    window.receive = (text) => {
        for (const {content, buffers, state} of JSON.parse(text, revive)) {
            if (content) emit("msg:custom", content, buffers);
            for (const key in state) set(key, state[key]);
        }
        return outbox.splice(0);
    };
    const source = `data:text/javascript,${encodeURIComponent(state._esm)}`;
    const widget = (await import(source)).default();
    widget.initialize({model});
    widget.render({model, el: document.body.appendChild(document.createElement("div"))});
};
"""


def _encode(value):
    return json.dumps(value, default=lambda binary: {"base64": b64encode(binary).decode()})


class Frame:
    def __init__(self, page, widget, scripts, assets=True):
        """`scripts` are the sources that the policy allows the app. Workers are never allowed.

        Without `assets`, the frame has never heard of the asset widget.
        """
        policy = (
            "default-src 'none'; style-src 'unsafe-inline'; worker-src 'none'; "
            f"script-src 'unsafe-inline' data: {scripts}"
        )
        document = (
            f'<!doctype html><meta http-equiv="Content-Security-Policy" content="{policy}">'
            f"<style>{_STYLE}</style><body><script>{_HOST}</script>"
        )
        size = "width=1300 height=900"
        page.set_content(f'<iframe sandbox="{SANDBOX}" srcdoc="{escape(document)}" {size}>')
        self._frame = page.locator("iframe").element_handle().content_frame()
        self._widget, self._waiting = widget, []
        self.body, self.view = self._frame.locator("body"), self._frame.locator(".scalewidget")
        widget._send = self._queue
        others = {widget._assets.model_id: widget._assets.get_state()} if assets else {}
        self._frame.wait_for_function("() => window.show")
        self._frame.evaluate(
            "(s) => show(s)", _encode({"state": widget.get_state(), "others": others})
        )

    def _queue(self, message, buffers=None):
        if message["method"] == "update":
            _put_buffers(message["state"], message["buffer_paths"], buffers)
            self._waiting.append({"state": message["state"]})
        elif message["method"] == "custom":
            self._waiting.append({"content": message["content"], "buffers": buffers})

    def pump(self):
        """Delivers each side's waiting messages to the other."""
        messages = [self._waiting.pop(0) for _ in range(len(self._waiting))]
        for data in self._frame.evaluate("(text) => receive(text)", _encode(messages)):
            self._widget._handle_msg({"content": {"data": data}, "buffers": []})
