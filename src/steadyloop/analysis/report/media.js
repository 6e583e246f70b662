// Show logged images, text and histograms, with a slider over the steps.
"use strict";

function mediaCard(run, name, { frames, count, chosen, unreadable }) {
  const frame = element("div", { className: "frame" }), caption = element("div", { className: "quiet" });
  const slider = element("input", { type: "range", min: 0, max: frames.length - 1, ariaLabel: `Step of ${name}` });
  const left = chosen - frames.length - unreadable, mark = element("span");
  const remarks = [
    run.label,
    chosen < count && `${whole(count)} logged; a report takes at most ${chosen}, spread over the run`,
    left && `${left} of ${chosen} left out for size; raise --size-mb`,
    unreadable && `${unreadable} unreadable`,
  ];
  const heading = element("h3", {}, mark, name, quiet(remarks.filter(Boolean).join(" · ")));
  const card = element("div", { className: "card" }, heading);
  byId("media").append(card);
  const paint = () => {
    mark.replaceChildren(swatch(run.color));
    if (frames[slider.value]?.counts) slider.oninput();
  };
  if (!frames.length) return { card, paint };
  card.append(frame, slider, caption);
  slider.hidden = frames.length === 1;
  slider.value = frames.length - 1;
  const plot = element("div", { className: "plot" });
  slider.oninput = () => {
    const now = frames[slider.value];
    caption.textContent = [`step ${whole(now.step)}`, now.caption].filter(Boolean).join(" · ");
    if (now.png) {
      const image = element("img", { src: `data:image/png;base64,${now.png}`, alt: name });
      image.onload = () => image.classList.toggle("small", image.naturalHeight < image.height);
      frame.replaceChildren(image);
    } else if (now.counts) {
      frame.replaceChildren(plot);
      drawHistogram(plot, now, run.color);
    } else {
      frame.replaceChildren(element("pre", {}, now.text));
    }
  };
  slider.oninput();
  return { card, paint };
}

const mediaCards = new Map();
function drawMedia() {
  const reels = runs.flatMap((run) => run.media.map(([name, reel]) => ({ run, name, reel })));
  const shown = new Set(shownRuns()), isVisible = ({ run, name }) => shown.has(run) && wanted(name);
  byId("media-section").hidden = !reels.length;
  for (const { run, name, reel } of reels.sort((one, other) => compare(one.name, other.name, 1))) {
    const visible = isVisible({ run, name });
    if (visible && !mediaCards.has(reel)) mediaCards.set(reel, mediaCard(run, name, reel));
    if (mediaCards.has(reel)) mediaCards.get(reel).card.hidden = !visible;
    if (visible) mediaCards.get(reel).paint();
  }
  say(byId("no-media"), reels.some(isVisible) ? "" : whyNothing(reels.map(({ name }) => name), "media"));
}
