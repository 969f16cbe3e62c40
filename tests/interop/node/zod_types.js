// Prints zod's schema of each type. Given outputs on standard input, prints those that zod refuses.
import { readFileSync } from "node:fs";
import * as z from "zod";

const [text, number] = [z.string(), z.number()];
const colour = z.enum(["red", "green"]);
const point = z.object({ x: number, y: number });
const cat = z.object({ kind: z.literal("cat").default("cat"), lives: z.int() });
const dog = z.object({ kind: z.literal("dog").default("dog"), name: text });
const tree = z.object({
  label: text,
  get children() {
    return z.array(tree).max(2);
  },
});
const TYPES = {
  string: text, number, int: z.int(), int32: z.int32(), uint32: z.uint32(), boolean: z.boolean(),
  null: z.null(), any: z.any(), json: z.json(), literal: z.literal(3), literals: z.literal(["a", 1]),
  enum: colour, nullable: text.nullable(), optional: text.optional(), defaulted: number.default(1),
  min: text.min(3), max: text.max(9), regex: text.regex(/^[A-Z]{2}\d{3}$/),
  startsWith: text.startsWith("ab"), endsWith: text.endsWith(".py"), includes: text.includes("@"),
  twoPatterns: text.startsWith("a").endsWith("z"), lowercase: text.lowercase(),
  lookAhead: text.regex(/^(?=.*\d)[a-c\d]{4}$/), template: z.templateLiteral([z.int(), "px"]),
  email: z.email(), url: z.url(), uuid: z.uuid(), uuid4: z.uuidv4(), uuid7: z.uuidv7(),
  guid: z.guid(), cuid: z.cuid(), cuid2: z.cuid2(), ulid: z.ulid(), nanoid: z.nanoid(),
  emoji: z.emoji(), e164: z.e164(), hostname: z.hostname(), hex: z.hex(), sha256: z.hash("sha256"),
  mac: z.mac(), base64: z.base64(), ipv4: z.ipv4(), ipv6: z.ipv6(), cidrv4: z.cidrv4(),
  date: z.iso.date(), time: z.iso.time(), datetime: z.iso.datetime(), duration: z.iso.duration(),
  offsetTime: z.iso.datetime({ offset: true }), localTime: z.iso.datetime({ local: true }),
  positive: number.positive(), range: number.min(-1.5).lt(2.5), multiple: z.int().multipleOf(5),
  array: z.array(point), nonEmpty: z.array(colour).min(1).max(3), tuple: z.tuple([text, number]),
  tupleWithRest: z.tuple([text], z.boolean()), record: z.record(text, number),
  enumKeys: z.record(colour, number), someEnumKeys: z.partialRecord(colour, point),
  patternKeys: z.record(text.regex(/^k\d+$/), text), longKeys: z.record(text.min(2), number),
  uuidKeys: z.record(z.uuid(), z.boolean()), union: z.union([text, point]),
  tagged: z.discriminatedUnion("kind", [cat, dog]), exclusive: z.xor([z.int(), number.min(0)]),
  intersection: z.intersection(z.looseObject({ a: text }), z.looseObject({ b: number })),
  strict: z.strictObject({ a: text }), catchall: z.object({ a: text }).catchall(number), tree,
};

const holding = (name) => z.object({ value: TYPES[name] });
const schemaOf = (name) => [name, z.toJSONSchema(holding(name), { io: process.argv[2] })];
const isRefused = ([name, output]) => !holding(name).safeParse(JSON.parse(output)).success;
const result = process.argv[2]
  ? Object.fromEntries(Object.keys(TYPES).map(schemaOf))
  : JSON.parse(readFileSync(0, "utf8")).filter(isRefused);
console.log(JSON.stringify(result));
