// Having the model write a conversation's last message.

import { streamChat } from "../api.js";
import { apiMessages } from "./conversation.js";

const ALTERNATIVES = 5;
const ROOM_FOR_AN_ANSWER = 1024;

/** Never throws: a failure becomes the answer's `error`, beside whatever had come. */
export async function writeAnswer({ settings, messages }, { context, signal, onProgress }) {
  const answer = messages.at(-1);
  const history = messages.slice(0, -1);
  let leftOut = alreadyLeftOut(history, context);
  for (;;) {
    try {
      answer.stats = { leftOut, context };
      const chunks = streamChat(requestBody(settings, history.slice(leftOut)), signal);
      return await receive(chunks, answer, onProgress);
    } catch (error) {
      const more = halfway(history, leftOut);
      if (error.code === "context_length_exceeded" && more > leftOut) leftOut = more;
      else if (signal.aborted) return void (answer.stats.finish = "stopped");
      else return void (answer.error = error.message);
    }
  }
}

/** The cut moves seldom and far, since each move makes the whole prompt miss the cache. */
function alreadyLeftOut(history, context) {
  const last = history.findLast((message) => message.stats?.prompt)?.stats;
  if (last?.context !== context) return 0;
  const room = context - last.prompt - last.completion;
  return room < Math.min(ROOM_FOR_AN_ANSWER, context / 4) ? halfway(history, last.leftOut) : last.leftOut;
}

/** The user's message that is halfway from `start` to the last. */
function halfway(history, start) {
  const turns = [...history.keys()].filter((at) => at >= start && history[at].role === "user");
  return turns[Math.floor(turns.length / 2)] ?? start;
}

function requestBody({ system, sampling, alternatives }, history) {
  return {
    ...sampling,
    ...(alternatives && { logprobs: true, top_logprobs: ALTERNATIVES }),
    messages: apiMessages(system, history),
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

async function receive(chunks, answer, onProgress) {
  const { stats } = answer;
  const began = performance.now();
  for await (const { choices: [choice], usage } of chunks) {
    if (choice) {
      stats.seconds = (performance.now() - began) / 1000;
      stats.firstToken ??= stats.seconds;
      stats.finish = choice.finish_reason;
      answer.content += choice.delta.content ?? "";
      answer.reasoning += choice.delta.reasoning ?? "";
      for (const step of choice.logprobs?.content ?? []) {
        (answer.tokens ??= []).push({ ...token(step), alternatives: step.top_logprobs.map(token) });
      }
    }
    if (usage) {
      stats.prompt = usage.prompt_tokens;
      stats.completion = usage.completion_tokens;
      stats.cached = usage.prompt_tokens_details?.cached_tokens;
    }
    onProgress();
  }
}

/** A part of a character is shown as its bytes. */
function token({ token: text, bytes, logprob }) {
  const hex = () => bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  return { text: text.includes("\ufffd") ? hex() : text, probability: Math.exp(logprob) };
}
