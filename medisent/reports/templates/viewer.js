// The slice viewer. viewer.py describes `data`. The promise resolves once the first slice is drawn.
// After each change, `root` gets the event "shown", so that a page can add panels of its own.
async function openViewer(root, data) {
  const part = (name) => root.querySelector(`[data-part="${name}"]`);
  const parts = (name) => [...root.querySelectorAll(`[data-part="${name}"]`)];
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const strides = [1, data.size[0], data.size[0] * data.size[1]];
  const frameStride = strides[2] * data.size[2];
  // Marching squares: for each pattern of a cell's four corners, the sides that a contour joins.
  const SIDES = [[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]];
  const JOINS = [[], [3, 0], [0, 1], [3, 1], [1, 2], [3, 0, 1, 2], [0, 2], [3, 2]];

  async function inflate(text) {
    const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return new Uint8Array(await new Response(stream).arrayBuffer());
  }

  async function decode(sheets) {
    const greys = new Uint8Array(frameStride * data.frames);
    let filled = 0;
    for (const src of sheets) {
      const sheet = Object.assign(new Image(), {src});
      await sheet.decode();
      const pen = new OffscreenCanvas(sheet.width, sheet.height).getContext("2d", {willReadFrequently: true});
      pen.drawImage(sheet, 0, 0);
      const pixels = pen.getImageData(0, 0, sheet.width, sheet.height).data;
      for (let n = 0; n < pixels.length; n += 4) greys[filled++] = pixels[n];
    }
    return greys;
  }

  const scans = await Promise.all(data.scans.map((scan) => decode(scan.sheets)));
  const masks = await Promise.all(data.masks.map((mask) => inflate(mask.voxels)));
  const uncertainty = data.uncertainty && await inflate(data.uncertainty);
  const tints = data.classes.map(({colour}) => [1, 3, 5].map((n) => parseInt(colour.substr(n, 2), 16)));
  const state = {cursor: [...data.cursor], frame: data.frame, main: 0};
  const canvases = parts("plane");
  const planeOf = (index) => data.planes[(state.main + index) % data.planes.length];
  const chosenScan = () => Number(part("scan")?.value ?? 0);

  function reset() {
    state.zoom = 1;
    state.centre = data.size.map((count) => count / 2);
    state.windows = data.scans.map(({window: [low, high]}) => ({level: (low + high) / 2, width: high - low}));
  }

  // Returns the index of the voxel at a column and row of a plane, in the shown frame.
  function sampler(plane, position) {
    let start = state.frame * frameStride + position * strides[plane.normal];
    const steps = plane.axes.map((axis, n) => {
      if (plane.flips[n]) start += (data.size[axis] - 1) * strides[axis];
      return plane.flips[n] ? -strides[axis] : strides[axis];
    });
    return (x, y) => start + x * steps[0] + y * steps[1];
  }

  // Returns the screen pixels of one voxel, and where the plane's corner lies, across and down.
  function placement(canvas, plane, zoom) {
    const room = [canvas.width, canvas.height];
    const fit = Math.min(...plane.axes.map((axis, n) => room[n] / (data.size[axis] * data.spacingMm[axis])));
    const scale = plane.axes.map((axis) => fit * zoom * data.spacingMm[axis]);
    const corner = plane.axes.map((axis, n) => {
      const centre = zoom > 1 ? state.centre[axis] : data.size[axis] / 2;
      return room[n] / 2 - scale[n] * (plane.flips[n] ? data.size[axis] - centre : centre);
    });
    return {scale, corner, pixelsPerMm: fit * zoom};
  }

  function picture(plane, at, shownClasses) {
    const [width, height] = plane.axes.map((axis) => data.size[axis]);
    const image = new ImageData(width, height);
    const tables = data.scans.map(({levels}, n) => {
      const {level, width} = state.windows[n];
      return levels.map((value) => 255 * clamp((value - level) / width + 0.5, 0, 1));
    });
    const chosen = chosenScan();
    const share = chosen ? part("blend").valueAsNumber : 1;
    const filled = (part("fill")?.checked || !scans.length) && masks.find((_, n) => parts("mask")[n].checked);
    const doubt = part("uncertainty")?.checked && uncertainty;
    for (let y = 0, n = 0; y < height; y++) {
      for (let x = 0; x < width; x++, n += 4) {
        const voxel = at(x, y);
        const grey = scans.length ? share * tables[chosen][scans[chosen][voxel]] + (1 - share) * tables[0][scans[0][voxel]] : 0;
        const tint = filled && shownClasses[filled[voxel] - 1] && tints[filled[voxel] - 1];
        const heat = doubt ? Math.min(1.7 * doubt[voxel] / data.uncertaintySteps, 0.85) : 0;
        for (let c = 0; c < 3; c++) {
          const value = tint ? 0.65 * grey + 0.35 * tint[c] : grey;
          image.data[n + c] = value + heat * ((c ? 40 * c : 255) - value);
        }
        image.data[n + 3] = 255;
      }
    }
    const sheet = new OffscreenCanvas(width, height);
    sheet.getContext("2d").putImageData(image, 0, 0);
    return sheet;
  }

  // Returns a path for each class, in screen pixels.
  function contours(mask, plane, at, {scale, corner}) {
    const [width, height] = plane.axes.map((axis) => data.size[axis]);
    const value = (x, y) => (x < 0 || y < 0 || x >= width || y >= height ? 0 : mask[at(x, y)]);
    const paths = data.classes.map(() => new Path2D());
    for (let y = -1; y < height; y++) {
      for (let x = -1; x < width; x++) {
        const a = value(x, y), b = value(x + 1, y), c = value(x + 1, y + 1), d = value(x, y + 1);
        if (a === b && a === c && a === d) continue;
        for (const label of new Set([a, b, c, d].filter(Boolean))) {
          const pattern = [a, b, c, d].reduce((bits, other, n) => bits | ((other === label) << n), 0);
          JOINS[Math.min(pattern, 15 - pattern)].forEach((side, n) => paths[label - 1][n % 2 ? "lineTo" : "moveTo"](
            corner[0] + scale[0] * (x + 0.5 + SIDES[side][0]), corner[1] + scale[1] * (y + 0.5 + SIDES[side][1])));
        }
      }
    }
    return paths;
  }

  // Draws one slice of a plane, and returns the pen, ready for writing.
  function draw(canvas, plane, position, zoom = 1) {
    const ratio = Math.max(devicePixelRatio, 1.5);
    Object.assign(canvas, {width: canvas.clientWidth * ratio, height: canvas.clientHeight * ratio});
    const pen = canvas.getContext("2d"), at = sampler(plane, position), placed = placement(canvas, plane, zoom);
    const shownClasses = parts("class").map((box) => box.checked);
    const sheet = picture(plane, at, shownClasses);
    pen.imageSmoothingQuality = "high";
    pen.drawImage(sheet, ...placed.corner, sheet.width * placed.scale[0], sheet.height * placed.scale[1]);
    masks.forEach((mask, order) => {
      if (!parts("mask")[order].checked) return;
      contours(mask, plane, at, placed).forEach((path, index) => {
        if (!shownClasses[index]) return;
        const width = ratio * (canvas.clientWidth > 400 ? 2 : 1.3);
        Object.assign(pen, {lineCap: "round", strokeStyle: data.classes[index].colour, lineWidth: order ? 1.7 * width : width});
        pen.stroke(path);
        if (order) Object.assign(pen, {strokeStyle: "#fff", lineWidth: 0.8 * width}).stroke(path);
      });
    });
    pen.scale(ratio, ratio);
    return Object.assign(pen, {font: "bold 14px sans-serif", fillStyle: "#fff", textAlign: "center", textBaseline: "middle", shadowColor: "#000", shadowBlur: 4});
  }

  function annotate(pen, plane) {
    const {clientWidth: width, clientHeight: height} = pen.canvas;
    const {scale, corner, pixelsPerMm} = placement({width, height}, plane, state.zoom);
    const places = [[width / 2, 12], [width - 16, height / 2], [width / 2, height - 11], [16, height / 2]];
    plane.marks.forEach((letters, side) => pen.fillText(letters, ...places[side]));
    const longest = width / 5 / pixelsPerMm, decade = 10 ** Math.floor(Math.log10(longest));
    const length = [5, 2, 1].map((step) => step * decade).find((step) => step <= longest) ?? 0;
    pen.fillRect(12, height - 13, length * pixelsPerMm, 3);
    Object.assign(pen, {textAlign: "left"}).fillText(`${Number(length.toPrecision(1))} ${data.unit}`, 12, height - 25);
    if (plane.normal === 2 && isDoubted(state.cursor[2])) {
      Object.assign(pen, {fillStyle: "#f0e442"}).fillText("? doubted slice", 12, 14);
    }
    if (data.planes.length === 1) return;
    const [x, y] = plane.axes.map((axis, n) => {
      const place = state.cursor[axis] + 0.5;
      return corner[n] + scale[n] * (plane.flips[n] ? data.size[axis] - place : place);
    });
    pen.fillStyle = "#f0e442";  // ticks at the edges, where the other planes cut this one
    for (const edge of [0, 1]) {
      pen.fillRect(x - 1, edge * (height - 7), 2, 7);
      pen.fillRect(edge * (width - 7), y - 1, 7, 2);
    }
  }

  const isDoubted = (index) => Boolean(data.doubted[state.frame]?.includes(index + 1));

  // Redraws the viewer. `slice` counts from 1, and `frame` from 0.
  function show({slice, frame} = {}) {
    if (slice !== undefined) Object.assign(state, {main: 0}).cursor[2] = slice - 1;
    state.frame = clamp(frame ?? state.frame, 0, data.frames - 1);
    state.cursor = state.cursor.map((index, axis) => clamp(index, 0, data.size[axis] - 1));
    canvases.forEach((canvas, index) => {
      const plane = planeOf(index);
      annotate(draw(canvas, plane, state.cursor[plane.normal], state.zoom), plane);
    });
    const normal = planeOf(0).normal, window = state.windows[chosenScan()];
    Object.assign(part("slice"), {max: data.size[normal], value: state.cursor[normal] + 1});
    part("slice-text").value = `${state.cursor[normal] + 1} of ${data.size[normal]}`;
    part("frame").value = part("frame-text").value = state.frame;
    part("zoom").value = Math.log2(state.zoom);
    part("zoom-text").value = `${state.zoom.toFixed(1)}×`;
    for (const name of window ? ["level", "width"] : []) {
      if (document.activeElement !== part(name)) part(name).value = Number(window[name].toPrecision(4));
    }
    root.dispatchEvent(new Event("shown"));
  }

  function zoomTo(zoom) {
    state.zoom = clamp(zoom, 1, 16);
    state.centre = state.cursor.map((index) => index + 0.5);
  }

  function adjust(wider, brighter) {
    const window = state.windows[chosenScan()] ?? {};
    window.level += brighter * window.width;
    window.width *= Math.exp(wider);
  }

  function moveCursor(across, down) {
    const plane = planeOf(0);
    plane.axes.forEach((axis, n) => {
      state.cursor[axis] += [across, down][n] * (plane.flips[n] ? -1 : 1) * Math.ceil(data.size[axis] / 40 / state.zoom);
    });
    zoomTo(state.zoom);
  }

  let timer = null;
  function play(isOn) {
    clearInterval(timer);
    timer = isOn && data.frames > 1 ? setInterval(() => show({frame: (state.frame + 1) % data.frames}), data.frameMs || 80) : null;
    if (part("play")) part("play").textContent = timer ? "Pause" : "Play";
  }

  const step = (count) => { state.cursor[planeOf(0).normal] += count; };
  const stepFrame = (count) => { play(false); state.frame = (state.frame + count + data.frames) % data.frames; };
  const toggle = (box) => { if (box) box.checked = !box.checked; };
  const KEYS = {
    ArrowUp: () => step(1), ArrowDown: () => step(-1), PageUp: () => step(10), PageDown: () => step(-10),
    ArrowRight: () => stepFrame(1), ArrowLeft: () => stepFrame(-1), " ": () => play(!timer),
    p: () => { state.main = (state.main + 1) % data.planes.length; },
    "+": () => zoomTo(state.zoom * 1.25), "=": () => zoomTo(state.zoom * 1.25), "-": () => zoomTo(state.zoom / 1.25),
    w: () => adjust(-0.15, 0), W: () => adjust(0.15, 0), l: () => adjust(0, -0.06), L: () => adjust(0, 0.06),
    c: () => toggle(parts("mask")[0]), r: () => toggle(parts("mask")[1]), f: () => toggle(part("fill")),
    u: () => toggle(part("uncertainty")), 0: reset,
    s: () => { if (part("scan")) part("scan").value = (chosenScan() + 1) % scans.length; },
  };
  const MOVES = {ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0]};
  // A page's only viewer takes the keys wherever the focus is. One of several needs the focus.
  (document.querySelectorAll(".viewer").length > 1 ? root : document).addEventListener("keydown", (event) => {
    const isForControl = event.target.matches("input[type=number], select") ||
      (event.target.matches("input[type=range]") && event.key in MOVES) ||
      (event.target.matches("button, input, summary") && event.key === " ");
    if (isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.shiftKey && event.key in MOVES) moveCursor(...MOVES[event.key]);
    else if (/^[1-9]$/.test(event.key)) toggle(parts("class")[event.key - 1]);
    else if (event.key in KEYS) KEYS[event.key]();
    else return;
    event.preventDefault();
    show();
  });

  canvases.forEach((canvas, index) => {
    let hasDragged = false;
    canvas.addEventListener("wheel", (event) => {
      if (event.ctrlKey) zoomTo(state.zoom * (event.deltaY < 0 ? 1.25 : 0.8));
      else if (data.size[planeOf(index).normal] > 1) state.cursor[planeOf(index).normal] -= Math.sign(event.deltaY);
      else return;
      event.preventDefault();
      show();
    }, {passive: false});
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerdown = () => { hasDragged = false; };
    canvas.onpointermove = (event) => {
      if (!event.buttons) return;
      hasDragged ||= Math.hypot(event.movementX, event.movementY) > 1;
      const plane = planeOf(index), {scale} = placement(canvas.getBoundingClientRect(), plane, state.zoom);
      if (event.buttons & 2) adjust(event.movementX / 200, event.movementY / 300);
      else plane.axes.forEach((axis, n) => {
        state.centre[axis] -= [event.movementX, event.movementY][n] / scale[n] * (plane.flips[n] ? -1 : 1);
      });
      show();
    };
    canvas.onclick = (event) => {
      if (hasDragged) return;
      const plane = planeOf(index), {scale, corner} = placement(canvas.getBoundingClientRect(), plane, state.zoom);
      plane.axes.forEach((axis, n) => {
        const place = Math.floor(([event.offsetX, event.offsetY][n] - corner[n]) / scale[n]);
        state.cursor[axis] = plane.flips[n] ? data.size[axis] - 1 - place : place;
      });
      show();
    };
    canvas.ondblclick = () => { state.main = (state.main + index) % data.planes.length; show(); };
  });

  root.addEventListener("input", ({target}) => {
    const name = target.dataset.part, value = target.valueAsNumber;
    if (name === "slice") state.cursor[planeOf(0).normal] = value - 1;
    if (name === "frame") stepFrame(value - state.frame);
    if (name === "zoom") zoomTo(2 ** value);
    if ((name === "level" && Number.isFinite(value)) || (name === "width" && value > 0)) state.windows[chosenScan()][name] = value;
    show();
  });
  part("play")?.addEventListener("click", () => play(!timer));
  part("reset").onclick = () => { reset(); show(); };

  // A link or button with `data-slice` or `data-frame` leads the page's first viewer there.
  if (root === document.querySelector(".viewer")) document.addEventListener("click", (event) => {
    const {slice, frame} = event.target.closest("[data-slice], [data-frame]")?.dataset ?? {};
    if (!slice && !frame) return;
    event.preventDefault();
    play(false);
    show({slice: slice && Number(slice), frame: frame && Number(frame)});
    canvases[0].scrollIntoView({block: "nearest"});
  });
  addEventListener("resize", () => show());
  reset();
  show();
  root.dataset.ready = "";
  return {root, data, state, part, draw, show, isDoubted};
}
