// Adds to the viewer: a picture of each slice with the base and the apex marked, and the time.
viewers[0].then(({root, data, state, part, draw, isDoubted}) => {
  const tiles = Array.from({length: data.size[2]}, (_, index) => {
    const tile = document.getElementById("slices").appendChild(document.createElement("canvas"));
    tile.dataset.slice = index + 1;
    return tile;
  });
  const namesOf = (places, place) => Object.keys(places).filter((name) => places[name] === place);

  function update() {
    tiles.forEach((tile, index) => {
      const pen = Object.assign(draw(tile, data.planes[0], index), {textAlign: "left"});
      const caption = [index + 1, ...namesOf(data.ends, index + 1)].join(" ");
      pen.fillText(caption, 5, 12);
      tile.title = isDoubted(index) ? `${caption}: the model doubts this slice` : caption;
      if (isDoubted(index)) Object.assign(pen, {font: "bold 22px sans-serif", fillStyle: "#f0e442"}).fillText("?", tile.clientWidth - 18, 15);
      tile.style.outline = index === state.cursor[2] ? "2px solid #e69f00" : "";
    });
    const time = data.frameMs && `${Math.round(state.frame * data.frameMs)} ms`;
    part("frame-text").value = [`${state.frame}`, time, ...namesOf(data.phases, state.frame)].filter(Boolean).join(", ");
    if (state.main === 0) part("slice-text").value += namesOf(data.ends, state.cursor[2] + 1).map((end) => `, ${end}`).join("");
    document.getElementById("now")?.setAttribute("transform", `translate(${(420 * state.frame) / (data.frames - 1)})`);
  }

  root.addEventListener("shown", update);
  update();
});
