// The engine's plan, as `hexinfer plan` gives it: the memory chart, and each decision with its reason.

import { byId, element } from "../dom.js";

const TERMS = {
  weights: "Weights",
  activations: "Activations",
  overhead: "Overhead",
  graphs: "Graphs",
  kv_cache: "KV cache",
  unused: "Not used",
};
const count = (number) => number.toLocaleString();

export function showPlan(plan) {
  const { requested, ...decisions } = plan.reasons;
  const ranks = plan.tensor_parallel_size > 1 ? ` of each of ${plan.tensor_parallel_size} ranks` : "";
  const summary = `${plan.architecture} on ${plan.device}`;
  byId("model-summary").textContent = `${summary}, with ${count(plan.max_model_len)} tokens of context.`;
  byId("plan-body").replaceChildren(
    element("p", {}, summary),
    element("h3", {}, `Memory${ranks}: ${bytes(plan.memory.requested)} of ${bytes(plan.memory.total)}`),
    element("p.hint", {}, requested),
    ...memoryChart(plan),
    element("p", {}, `The cache holds ${count(plan.kv_tokens)} tokens.`),
    ...plan.notes.map((note) => element("p.notice", {}, note)),
    element("h3", {}, "Decisions"),
    element("dl", {}, ...Object.entries(decisions).flatMap((each) => decision(plan, ...each))),
  );
  byId("open-plan").disabled = false;
  byId("open-plan").onclick = () => byId("plan").showModal();
}

function decision(plan, name, reason) {
  const value = { true: "on", false: "off" }[plan[name]] ?? String(plan[name]);
  return [
    element("dt", {}, name),
    element("dd", {}, element("strong", {}, value), element("span.hint", {}, reason)),
  ];
}

function memoryChart({ memory, measured, kv_bytes_per_token: perToken }) {
  const used = Object.keys(TERMS).reduce((sum, term) => sum + (memory[term] ?? 0), 0);
  const sizes = { ...memory, unused: Math.max(0, memory.total - used) };
  const remarks = { kv_cache: `${count(perToken)} bytes a token`, unused: "" };
  const [bar, legend] = [element("div.memory-bar"), element("table.legend")];
  bar.setAttribute("aria-hidden", "true");
  for (const [term, label] of Object.entries(TERMS).filter(([term]) => sizes[term])) {
    const part = bar.appendChild(element(`span.${term}`, { title: `${label}: ${bytes(sizes[term])}` }));
    part.style.flexGrow = (100 * sizes[term]) / memory.total;
    const cells = [
      element("th", { scope: "row" }, element(`span.swatch.${term}`), label),
      element("td", {}, bytes(sizes[term])),
      element("td.hint", {}, remarks[term] ?? (measured.includes(term) ? "measured" : "estimated")),
    ];
    legend.append(element("tr", {}, ...cells));
  }
  return [bar, legend];
}

function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
