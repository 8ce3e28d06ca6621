from playwright.sync_api import expect

TRAIN = """
import torch
from scalewidget import Observer, ScaleWidget

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.02)
w = ScaleWidget(model, view="training")
observer = Observer(model, sink=w)
for _ in range(30):
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
    observer.log_gradient_norm(strategy="all")
    observer.log_weights_distribution()
w
"""


def test_what_an_observer_logs_is_in_the_training_view(nb):
    nb.run(TRAIN)
    widget = nb.widget()
    expect(widget.locator(".sw-chart-key").filter(has_text="total_model")).to_be_visible()
    panel = widget.get_by_label("Distribution over time")
    panel.get_by_role("combobox").select_option(label="observer/weights/total_model")
    expect(panel.locator("[data-slices]")).to_have_attribute("data-slices", "30")
