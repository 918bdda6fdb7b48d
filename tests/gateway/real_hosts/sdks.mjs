// An agent loop for each SDK, streamed and not. The base URLs come from the environment.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { generateText, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const schema = { type: "object", properties: { path: { type: "string" } } };
const opening = () => [{ role: "user", content: "Never push to main." }];
const lines = (from, to) => Array.from({ length: to - from }, (_, n) => `finding ${from + n} matters little`).join("\n");
// Each fits the budget, and the first two together do not.
const files = {
  survey: `${lines(0, 150)}\nthe lighthouse keeper prefers marmalade\n${lines(150, 300)}`,
  long: lines(300, 660),
  short: "the file's text",
};
// The calls that the current loop has been shown.
let shown;

function answer(name, { path }) {
  shown.push(name);
  return files[path] ?? "no such file";
}

async function chat(stream) {
  const request = { model: "gpt-4o", messages: opening(), tools: [{ type: "function", function: { name: "read", parameters: schema } }] };
  const { completions } = new OpenAI().chat;
  for (;;) {
    const { message } = (await (stream ? completions.stream(request).finalChatCompletion() : completions.create(request))).choices[0];
    if (!message.tool_calls?.length) return message.content;
    const result = ({ id, function: call }) => ({ role: "tool", tool_call_id: id, content: answer(call.name, JSON.parse(call.arguments)) });
    request.messages.push(message, ...message.tool_calls.map(result));
  }
}

async function responses(stream) {
  const request = { model: "gpt-5", input: opening(), tools: [{ type: "function", name: "read", parameters: schema }] };
  const sdk = new OpenAI().responses;
  for (;;) {
    const reply = await (stream ? sdk.stream(request).finalResponse() : sdk.create(request));
    const calls = reply.output.filter((item) => item.type === "function_call");
    if (!calls.length) return reply.output_text;
    const result = (call) => ({ type: "function_call_output", call_id: call.call_id, output: answer(call.name, JSON.parse(call.arguments)) });
    request.input.push(...reply.output, ...calls.map(result));
  }
}

async function messages(stream) {
  const request = { model: "claude-sonnet-4-6", max_tokens: 1000, messages: opening(), tools: [{ name: "read", input_schema: schema }] };
  const sdk = new Anthropic().messages;
  for (;;) {
    const { content } = await (stream ? sdk.stream(request).finalMessage() : sdk.create(request));
    const calls = content.filter((block) => block.type === "tool_use");
    if (!calls.length) return content.at(-1).text;
    const results = calls.map((call) => ({ type: "tool_result", tool_use_id: call.id, content: answer(call.name, call.input) }));
    request.messages.push({ role: "assistant", content }, { role: "user", content: results });
  }
}

const vercel = (model) => async (stream) => {
  const read = tool({ inputSchema: z.object({ path: z.string() }), execute: async ({ path }) => files[path] });
  const request = { model, messages: opening(), tools: { read }, stopWhen: stepCountIs(9), maxRetries: 0 };
  const result = stream ? streamText(request) : await generateText(request);
  shown = (await result.steps).flatMap((step) => step.toolCalls.map((call) => call.toolName));
  return await result.text;
};

const claude = anthropic("claude-sonnet-4-6");
const answers = [];
for (const loop of [chat, responses, messages, vercel(openai.chat("gpt-4o")), vercel(openai("gpt-5")), vercel(claude)]) {
  for (const stream of [true, false]) {
    shown = [];
    answers.push({ text: await loop(stream), calls: shown });
  }
}
console.log(JSON.stringify(answers));
