// An agent on the official NATS client, with no keepline code. Needs `keepline up` and OPENAI_API_KEY.
//
//   npm install && node agent.js my-session "Which licence does this project have?"

import { createHash, randomUUID } from "node:crypto";
import { readdir, readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { jetstream } from "@nats-io/jetstream";
import { connect, createInbox, headers } from "@nats-io/transport-node";

const AGENT = "node-reader";
const MODEL = process.env.OPENAI_MODEL ?? "gpt-4o";
const PART_BYTES = 512 * 1024;
const READ_FILE = {
  name: "read_file",
  description: "Read a text file in the current folder.",
  parameters: { type: "object", properties: { name: { type: "string" } }, required: ["name"] },
};

const [session, question] = process.argv.slice(2);
if (!question || !/^[\w-]+$/.test(session)) {
  console.error("usage: node agent.js SESSION QUESTION (SESSION: letters, digits, - and _)");
  process.exit(2);
}
const inboxPrefix = `_INBOX.${AGENT}`;
const server = new URL(process.env.KEEPLINE_URL ?? "nats://127.0.0.1:4222");
// `keepline up` keeps its token where only its own user can read it. It is for no other machine.
const tokenFile = `${homedir()}/.local/state/keepline/${server.port}.token`;
const localToken = server.hostname === "127.0.0.1" && (await readFile(tokenFile, "utf8").catch(() => ""));
const token = process.env.KEEPLINE_NATS_TOKEN || localToken || undefined;
const nats = await connect({ servers: server.host, token, inboxPrefix });
const subject = (verb) => `keepline.${verb}.${AGENT}.${session}`;

async function store(bytes, fields) {
  const given = headers();
  for (const [name, value] of Object.entries(fields)) given.set(`Keepline-${name}`, value);
  return (await jetstream(nats).publish(subject("events"), bytes, { headers: given })).seq;
}

// An event is one provider message. One above the server's max_payload goes in parts.
async function publish(event, fields = {}) {
  const bytes = Buffer.from(JSON.stringify(event));
  const own = { Id: randomUUID(), ...fields };
  if (bytes.length <= PART_BYTES) return store(bytes, own);
  const count = Math.ceil(bytes.length / PART_BYTES);
  for (let n = 1; n <= count; n++) {
    await store(bytes.subarray((n - 1) * PART_BYTES, n * PART_BYTES), { Part: `${own.Id}/${n}` });
  }
  const sha256 = createHash("sha256").update(bytes).digest("hex");
  return store(JSON.stringify({ count, sha256 }), { ...own, Part: `${own.Id}/end` });
}

// A large reply comes in parts too, each marked "<number>/<count>".
async function request(verb, body) {
  const inbox = createInbox(inboxPrefix);
  const replies = nats.subscribe(inbox, { timeout: 30_000 });
  nats.publish(subject(verb), JSON.stringify(body), { reply: inbox });
  const parts = [];
  for await (const reply of replies) {
    if (reply.headers?.code === 503) throw new Error("no assembler is running");
    parts.push(reply.data);
    const count = Number(reply.headers?.get("Keepline-Part").split("/")[1] ?? 1);
    if (parts.length === count) break;
  }
  return JSON.parse(Buffer.concat(parts).toString());
}

async function ask(verb, body) {
  for (let attempt = 1; ; attempt++) {
    const reply = await request(verb, body);
    if (!reply.error) return reply;
    if (attempt === 8 || !["behind", "overloaded"].includes(reply.error.code)) {
      throw new Error(`${reply.error.code}: ${reply.error.message}`);
    }
    await sleep(100 * attempt);
  }
}

// The prompt declares keepline's own tools. Each is one request.
const tools = {
  async read_file({ name }) {
    const names = (await readdir(".")).filter((one) => !one.startsWith("."));
    return names.includes(name) ? readFile(name, "utf8") : `No such file. There are: ${names.join(", ")}`;
  },
  async keepline_expand({ ref, cursor }) {
    const page = await ask("expand", { ref, cursor });
    return page.next ? `${page.text}\n[more follows: cursor "${page.next}"]` : page.text;
  },
  async keepline_search({ query, cursor }) {
    return JSON.stringify(await ask("search", { query, cursor }));
  },
};

async function run({ name, arguments: given }) {
  try {
    return Object.hasOwn(tools, name) ? await tools[name](JSON.parse(given)) : `Error: there is no tool ${name}`;
  } catch (error) {
    return `Error: ${error.message}`;
  }
}

async function complete(prompt) {
  const response = await fetch(`${process.env.OPENAI_BASE_URL ?? "https://api.openai.com/v1"}/chat/completions`, {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${process.env.OPENAI_API_KEY}` },
    body: JSON.stringify({ model: MODEL, ...prompt }),
  });
  if (!response.ok) throw new Error(`the model answered ${response.status}: ${await response.text()}`);
  return response.json();
}

try {
  // With a fixed id, a second run adds nothing here, and goes on with the conversation.
  await publish([{ type: "function", function: READ_FILE }], { Kind: "tools", Id: "tools" });
  await publish({ role: "system", content: "Answer from the files in this folder." }, { Id: "system" });
  await publish({ role: "user", content: question });
  for (;;) {
    const context = await ask("assemble", { budget: 16_000, model: MODEL });
    const { choices, usage } = await complete(context.request);
    const { message } = choices[0];
    await publish(message, { Prompt: context.etag, ...(usage && { Usage: JSON.stringify(usage) }) });
    if (!message.tool_calls?.length) {
      console.log(message.content);
      break;
    }
    for (const call of message.tool_calls) {
      await publish({ role: "tool", tool_call_id: call.id, content: await run(call.function) });
    }
  }
} finally {
  await nats.close();
}
