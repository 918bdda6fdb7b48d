// An agent loop for each SDK, streamed and not. The base URLs come from the environment.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { generateText, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const schema = { type: "object", properties: { path: { type: "string" } } };
const opening = () => [{ role: "user", content: "Never push to main." }];
const output = "the file's text";

async function chat(stream) {
  const request = { model: "gpt-4o", messages: opening(), tools: [{ type: "function", function: { name: "read", parameters: schema } }] };
  const { completions } = new OpenAI().chat;
  for (;;) {
    const { message } = (await (stream ? completions.stream(request).finalChatCompletion() : completions.create(request))).choices[0];
    if (!message.tool_calls?.length) return message.content;
    request.messages.push(message, ...message.tool_calls.map((call) => ({ role: "tool", tool_call_id: call.id, content: output })));
  }
}

async function responses(stream) {
  const request = { model: "gpt-5", input: opening(), tools: [{ type: "function", name: "read", parameters: schema }] };
  const sdk = new OpenAI().responses;
  for (;;) {
    const reply = await (stream ? sdk.stream(request).finalResponse() : sdk.create(request));
    const calls = reply.output.filter((item) => item.type === "function_call");
    if (!calls.length) return reply.output_text;
    request.input.push(...reply.output, ...calls.map(({ call_id }) => ({ type: "function_call_output", call_id, output })));
  }
}

async function messages(stream) {
  const request = { model: "claude-sonnet-4-6", max_tokens: 1000, messages: opening(), tools: [{ name: "read", input_schema: schema }] };
  const sdk = new Anthropic().messages;
  for (;;) {
    const { content } = await (stream ? sdk.stream(request).finalMessage() : sdk.create(request));
    const calls = content.filter((block) => block.type === "tool_use");
    if (!calls.length) return content.at(-1).text;
    const results = calls.map((call) => ({ type: "tool_result", tool_use_id: call.id, content: output }));
    request.messages.push({ role: "assistant", content }, { role: "user", content: results });
  }
}

const vercel = (model) => async (stream) => {
  const read = tool({ inputSchema: z.object({ path: z.string() }), execute: async () => output });
  const request = { model, messages: opening(), tools: { read }, stopWhen: stepCountIs(9), maxRetries: 0 };
  return stream ? await streamText(request).text : (await generateText(request)).text;
};

const claude = anthropic("claude-sonnet-4-6");
const answers = [];
for (const loop of [chat, responses, messages, vercel(openai.chat("gpt-4o")), vercel(openai("gpt-5")), vercel(claude)]) {
  for (const stream of [true, false]) answers.push(await loop(stream));
}
console.log(JSON.stringify(answers));
