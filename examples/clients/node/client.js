// A tour of a served run's gRPC services, from the files in proto/ alone. It prints what it saw as JSON.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";
import { decodeGroup, encodeGroup } from "./groups.js";

const PROTO = fileURLToPath(new URL("../../../proto", import.meta.url));
const OPTIONS = { "grpc.max_receive_message_length": 128 << 20, "grpc.enable_http_proxy": 0 };

function connect(runDir) {
  const files = ["tercet/v1/explorer.proto", "tercet/v1/tables.proto"];
  const definition = loader.loadSync(files, { includeDirs: [PROTO], keepCase: true, defaults: true, enums: String });
  const { ExplorerService, TableService } = grpc.loadPackageDefinition(definition).tercet.v1;
  const services = JSON.parse(readFileSync(join(runDir, "services.json")));
  const address = (name) => services.find((service) => service.name === name).address;
  const credentials = grpc.credentials.createInsecure();
  return [
    new ExplorerService(address("explorer"), credentials, OPTIONS),
    new TableService(address("buffer"), credentials, OPTIONS),
  ];
}

const metadata = new grpc.Metadata();
if (process.env.TERCET_TOKEN) metadata.set("authorization", `Bearer ${process.env.TERCET_TOKEN}`);
const call = (client, method, request) => promisify(client[method]).call(client, request, metadata);

async function teach(explorer, question) {
  const body = { messages: [{ role: "user", content: question }], n: 4, max_tokens: 16 };
  const { id, texts } = await call(explorer, "Complete", { body_json: JSON.stringify(body) });
  for (const [index, text] of texts.entries()) {
    await call(explorer, "Feedback", { reward: Number(text.includes("5")), msg_ids: [`${id}:${index}`], task_id: id });
  }
  return { texts, commit: await call(explorer, "Commit", {}) };
}

async function sampleGroup(explorer, question, table) {
  const sampling = { samples: 2, max_new_tokens: 16, temperature: 1, seed: 7 };
  const { prompt_tokens: prompt, replies, version } = await call(explorer, "Generate", { text: question, sampling });
  const zeros = prompt.map(() => 0);
  const experiences = replies.map((reply) => ({
    tokens: [...prompt, ...reply.tokens],
    mask: [...zeros, ...reply.tokens.map(() => 1)],
    logprobs: [...zeros, ...reply.logprobs],
    reward: Number(reply.text.includes("5")),
    version,
  }));
  return { table, id: randomUUID(), experiences };
}

async function readBatch(tables, table) {
  const request = { reader: "node-example", tables: { [table]: 1 }, size: 1, timeout_s: 10 };
  const parts = await tables.Read(request, metadata).toArray();
  if (parts[0].outcome !== "OUTCOME_BATCH") throw new Error(`No batch came: ${parts[0].outcome}`);
  await call(tables, "Acknowledge", { reader: request.reader, number: parts[0].number });
  return parts.flatMap((part) => part.groups.map(decodeGroup));
}

async function tour(runDir) {
  const [explorer, tables] = connect(runDir);
  const taught = await teach(explorer, "what is 2 + 3?");
  const written = await sampleGroup(explorer, "what is 2 + 3?", "from-node");
  const { stored } = await call(tables, "Write", { groups: [encodeGroup(written)] });
  return { taught, written, stored, read: await readBatch(tables, "from-node") };
}

const [command, path] = process.argv.slice(2);
const commands = { tour, decode: (file) => decodeGroup(readFileSync(file)) };
if (!Object.hasOwn(commands, command) || !path) {
  console.error("Usage: node client.js tour RUN_DIR | decode FILE.msgpack");
  process.exit(2);
}
console.log(JSON.stringify(await commands[command](path)));
