import { expect, test } from "vitest";
import { Camera, MARGIN } from "./camera";

function cameraOn(width: number, height: number): Camera {
  const camera = Object.assign(new Camera(), { pane: { width: 900, height: 500 } });
  camera.picture = { width, height };
  camera.centre(1);
  return camera;
}

function onScreen(camera: Camera, x: number, y: number) {
  const view = camera.view.value;
  return [view.x + x * view.zoom, view.y + y * view.zoom];
}

test("zooming keeps the point under the pointer, and a new layout keeps the anchor", () => {
  const camera = cameraOn(400, 300);
  expect(onScreen(camera, 50, 20)).toEqual([300, 120]);
  camera.zoomBy(2, { x: 300, y: 120 });
  expect(onScreen(camera, 50, 20)).toEqual([300, 120]);
  camera.hold({ x: 50, y: 20 }, { x: 10, y: 200 });
  expect(onScreen(camera, 10, 200)).toEqual([300, 120]);
});

test("the wheel is left to the page once there is no more to see", () => {
  expect(cameraOn(400, 300).scroll(0, -100)).toBe(false);
  const tall = cameraOn(400, 2000);
  expect([tall.scroll(0, 100), tall.scroll(0, -5000), tall.scroll(0, -1)]).toEqual([
    false,
    true,
    false,
  ]);
  expect(onScreen(tall, 0, 2000)[1]).toBe(500 - MARGIN);
});

test("showing moves only what is out of sight", () => {
  const camera = cameraOn(400, 2000);
  camera.show({ x: 0, y: 100, width: 50, height: 50 });
  expect(onScreen(camera, 0, 0)).toEqual([250, MARGIN]);
  camera.show({ x: 0, y: 1000, width: 50, height: 50 });
  expect(onScreen(camera, 0, 1050)).toEqual([250, 500 - MARGIN]);
});

test("the drawn band covers the pane, and a small scroll leaves it alone", () => {
  const camera = cameraOn(400, 30_000);
  const near = camera.near(500);
  camera.scroll(0, -10_000);
  const band = near.value;
  expect(onScreen(camera, 0, band[0])[1]).toBeLessThan(0);
  expect(onScreen(camera, 0, band[1])[1]).toBeGreaterThan(500);
  expect(band[1] - band[0]).toBeLessThan(2000);
  camera.scroll(0, -5);
  expect(near.value).toBe(band);
});
