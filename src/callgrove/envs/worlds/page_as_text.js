// Lists what can be seen of a MiniWoB++ page, a line for each innermost element.
// An element keeps its number for the whole episode.
() => {
  const known = (window.callgroveElements ??= []), lines = [];
  const apart = ["query", "reward-display", "sync-task-cover", "click-canvas"];
  const words = (node) => node.textContent.replace(/\s+/g, " ").trim();

  function describe(element, text) {
    if (!known.includes(element)) known.push(element);
    const tag = element.tagName.toLowerCase(), style = getComputedStyle(element);
    let kind = tag === "input" ? element.type : element.getAttribute("role") || tag;
    if (kind === "text") kind = tag === "input" ? "textbox" : kind;
    if (tag === "a" || (["span", "div"].includes(kind) && text && style.cursor === "pointer")) kind = "link";
    const parts = [`[${known.indexOf(element) + 1}]`, kind];
    if (tag === "select") {
      parts.push([...element.options].map((one) => JSON.stringify(one.text) + (one.selected ? "*" : "")).join(" "));
    } else if (["checkbox", "radio"].includes(element.type)) {
      parts.push(element.checked ? "checked" : "unchecked");
    } else if (["input", "textarea"].includes(tag)) {
      parts.push(element.placeholder || element.id, JSON.stringify(element.value));
    } else if (text) {
      parts.push(JSON.stringify(text));
    } else {
      // With no words, only its name or its colour says what it is.
      const colour = element instanceof SVGElement ? style.fill : style.backgroundColor;
      const name = element.getAttribute("class") || element.id;
      if (!name && colour === "rgba(0, 0, 0, 0)") return known.pop();
      parts.push(name, colour === "rgba(0, 0, 0, 0)" ? "" : colour);
    }
    lines.push(parts.filter(Boolean).join(" "));
  }

  function visit(element) {
    const style = getComputedStyle(element), box = element.getBoundingClientRect();
    if (apart.includes(element.id) || style.display === "none" || style.visibility === "hidden") return;
    if (!element.children.length || ["SELECT", "BUTTON"].includes(element.tagName)) {
      if (box.width && box.height) describe(element, words(element));
      return;
    }
    const before = lines.length;
    for (const child of element.childNodes) {
      if (child instanceof Element) visit(child);
      else if (child instanceof Text && words(child)) {
        // A box's label, or a header's words after its icon, go on that element's line.
        if (lines.length === before + 1) lines[before] += ` ${JSON.stringify(words(child))}`;
        else if (element.hasAttribute("role")) describe(element, words(child));
        else lines.push(words(child));
      }
    }
  }

  visit(document.body);
  return lines.join("\n");
}
