const slices = JSON.parse(document.getElementById("slices").textContent);
const slider = document.getElementById("slice");
const panels = document.querySelector(".panels");

function showSlice() {
  const slice = slices[slider.value];
  panels.querySelectorAll("image").forEach((image, channel) => image.setAttribute("href", slice.images[channel]));
  panels.querySelectorAll("path").forEach((path, colour) => path.setAttribute("d", slice.shapes[colour]));
  document.querySelector("output").textContent = slice.caption;
}

slider.addEventListener("input", showSlice);

// One wheel notch is one slice. A touchpad sends many small deltas, which accumulate.
let wheelDelta = 0;
panels.addEventListener("wheel", (event) => {
  if (event.ctrlKey) return;
  event.preventDefault();
  wheelDelta += event.deltaMode ? 100 * event.deltaY : event.deltaY;
  if (Math.abs(wheelDelta) < 30) return;
  slider.valueAsNumber -= Math.sign(wheelDelta);
  wheelDelta = 0;
  showSlice();
}, { passive: false });

document.getElementById("outlines").addEventListener("change", (event) => {
  for (const outline of panels.querySelectorAll(".outline")) outline.style.display = event.target.checked ? "" : "none";
});
