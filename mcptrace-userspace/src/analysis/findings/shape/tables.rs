//! The shapes of MCP's parameters and results, in all its revisions. A test compares them with the official schemas.

use super::grammar::Shape::{
    Any, Base64, Boolean, Count, Fraction, Id, Integer, List, Map, Nullable, Number, Object,
    OneOrList, Tagged, Text, With, Word,
};
use super::grammar::{FIRST, Member, Shape, Variant, optional, required};
use crate::analysis::findings::seen::Revision;

const AUDIO: Revision = Revision(20250326);
const LINKS: Revision = Revision(20250618);
const TASKS: Revision = Revision(20251125);
const STATELESS: Revision = Revision::STATELESS;

const OBJECT: Shape = Map(&Any);
const ROLE: Shape = Word(&["user", "assistant"]);
const LEVEL: Shape =
    Word(&["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]);

const META: &[Member] = &[optional("_meta", OBJECT)];
/// The same in a request, which may ask for progress.
const TRACKED: &[Member] = &[optional("_meta", Object(&[&[optional("progressToken", Id)]]))];
const NAMED: &[Member] = &[
    required("name", Text),
    optional("title", Text),
    optional("description", Text),
    optional("icons", List(&ICON)),
];
const ICON: Shape = Object(&[&[
    required("src", Text),
    optional("mimeType", Text),
    optional("sizes", List(&Text)),
    optional("theme", Word(&["light", "dark"])),
]]);
const ANNOTATED: &[Member] = &[optional(
    "annotations",
    Object(&[&[
        optional("audience", List(&ROLE)),
        optional("priority", Fraction),
        optional("lastModified", Text),
    ]]),
)];

const ADDRESSED: &[Member] = &[required("uri", Text), optional("mimeType", Text)];
const RESOURCE: Shape = Object(&[NAMED, ADDRESSED, &[optional("size", Integer)], ANNOTATED, META]);
const TEMPLATE: Shape =
    Object(&[NAMED, &[required("uriTemplate", Text), optional("mimeType", Text)], ANNOTATED, META]);
const CONTENTS: Shape = With(
    "blob",
    &Object(&[ADDRESSED, &[required("blob", Base64)], META]),
    &Object(&[ADDRESSED, &[required("text", Text)], META]),
);

const TEXT: Variant = Variant {
    tag: "text",
    since: FIRST,
    shape: Object(&[&[required("text", Text), required("type", Any)], ANNOTATED, META]),
};
const MEDIA: Shape =
    Object(&[&[required("data", Base64), required("mimeType", Text)], ANNOTATED, META]);
const IMAGE: Variant = Variant { tag: "image", since: FIRST, shape: MEDIA };
const SOUND: Variant = Variant { tag: "audio", since: AUDIO, shape: MEDIA };
const CONTENT: Shape = Tagged(&[
    TEXT,
    IMAGE,
    SOUND,
    Variant { tag: "resource_link", since: LINKS, shape: RESOURCE },
    Variant {
        tag: "resource",
        since: FIRST,
        shape: Object(&[&[required("resource", CONTENTS)], ANNOTATED, META]),
    },
]);
const TOOL_OUTPUT: &[Member] = &[
    required("content", List(&CONTENT)),
    optional("isError", Boolean),
    optional("structuredContent", OBJECT).until(STATELESS),
];

const OBJECT_SCHEMA: Shape = Object(&[&[
    required("type", Word(&["object"])),
    optional("properties", Map(&OBJECT)).until(STATELESS),
    optional("required", List(&Text)).until(STATELESS),
    optional("$schema", Text),
]]);
const TOOL: Shape = Object(&[
    NAMED,
    &[
        required("inputSchema", OBJECT_SCHEMA),
        optional("outputSchema", OBJECT_SCHEMA).until(STATELESS),
        optional("outputSchema", Object(&[&[optional("$schema", Text)]])),
        optional(
            "annotations",
            Object(&[&[
                optional("title", Text),
                optional("readOnlyHint", Boolean),
                optional("destructiveHint", Boolean),
                optional("idempotentHint", Boolean),
                optional("openWorldHint", Boolean),
            ]]),
        ),
        optional(
            "execution",
            Object(&[&[optional("taskSupport", Word(&["forbidden", "optional", "required"]))]]),
        )
        .until(STATELESS),
    ],
    META,
]);
const PROMPT: Shape = Object(&[
    NAMED,
    &[optional("arguments", List(&Object(&[NAMED, &[optional("required", Boolean)]])))],
    META,
]);

const IMPLEMENTATION: Shape =
    Object(&[NAMED, &[required("version", Text), optional("websiteUrl", Text)]]);
const CHANGING: &[Member] = &[optional("listChanged", Boolean)];
const EXTENSIBLE: &[Member] = &[
    optional("experimental", Map(&OBJECT)),
    optional("extensions", Map(&OBJECT)),
    optional("tasks", OBJECT).until(STATELESS),
];
const CLIENT_CAPABILITIES: Shape = Object(&[
    &[
        optional("roots", Object(&[CHANGING])),
        optional("sampling", Object(&[&[optional("context", OBJECT), optional("tools", OBJECT)]])),
        optional("elicitation", Object(&[&[optional("form", OBJECT), optional("url", OBJECT)]])),
    ],
    EXTENSIBLE,
]);
const SERVER_CAPABILITIES: Shape = Object(&[
    &[
        optional("tools", Object(&[CHANGING])),
        optional("prompts", Object(&[CHANGING])),
        optional("resources", Object(&[CHANGING, &[optional("subscribe", Boolean)]])),
        optional("logging", OBJECT),
        optional("completions", OBJECT),
    ],
    EXTENSIBLE,
]);

const SAMPLED: &[Member] = &[
    required("role", ROLE),
    required(
        "content",
        OneOrList(&Tagged(&[
            TEXT,
            IMAGE,
            SOUND,
            Variant {
                tag: "tool_use",
                since: TASKS,
                shape: Object(&[
                    &[required("id", Text), required("name", Text), required("input", OBJECT)],
                    META,
                ]),
            },
            Variant {
                tag: "tool_result",
                since: TASKS,
                shape: Object(&[&[required("toolUseId", Text)], TOOL_OUTPUT, META]),
            },
        ])),
    ),
];
const SAMPLING: &[Member] = &[
    required("messages", List(&Object(&[SAMPLED, META]))),
    required("maxTokens", Integer),
    optional("systemPrompt", Text),
    optional("includeContext", Word(&["none", "thisServer", "allServers"])),
    optional("temperature", Number),
    optional("stopSequences", List(&Text)),
    optional("metadata", OBJECT),
    optional("tools", List(&TOOL)),
    optional("toolChoice", Object(&[&[optional("mode", Word(&["auto", "none", "required"]))]])),
    optional(
        "modelPreferences",
        Object(&[&[
            optional("hints", List(&Object(&[&[optional("name", Text)]]))),
            optional("costPriority", Fraction),
            optional("speedPriority", Fraction),
            optional("intelligencePriority", Fraction),
        ]]),
    ),
];
/// A form's fields are flat: a nested object is the usual mistake.
const FORM_FIELD: Shape = Object(&[&[
    required("type", Word(&["string", "number", "integer", "boolean", "array"])),
    optional("title", Text),
    optional("description", Text),
]]);
const FORM: Shape = Object(&[&[
    required("type", Word(&["object"])),
    required("properties", Map(&FORM_FIELD)),
    optional("$schema", Text),
    optional("required", List(&Text)),
]]);
const ELICITATION: Shape = With(
    "url",
    &Object(&[
        &[
            required("message", Text),
            required("mode", Word(&["url"])),
            required("url", Text),
            required("elicitationId", Text).until(STATELESS),
        ],
        TRACKED,
    ]),
    &Object(&[
        &[
            required("message", Text),
            optional("mode", Word(&["form"])),
            required("requestedSchema", FORM),
        ],
        TRACKED,
    ]),
);

const TASK_ID: &[Member] = &[required("taskId", Text)];
/// Since the stateless revision tasks are an extension, with a shape of its own.
const TASK: &[Member] = &[
    required("status", Word(&["working", "input_required", "completed", "failed", "cancelled"])),
    required("createdAt", Text).until(STATELESS),
    required("lastUpdatedAt", Text).until(STATELESS),
    required("ttl", Nullable(&Integer)).until(STATELESS),
    optional("pollInterval", Integer).until(STATELESS),
    optional("statusMessage", Text),
];

/// What the parameters of each request to a server may have.
const REQUEST: &[Member] = &[optional(
    "_meta",
    Object(&[&[
        optional("progressToken", Id),
        optional("io.modelcontextprotocol/protocolVersion", Text).required_since(STATELESS),
        optional("io.modelcontextprotocol/clientCapabilities", CLIENT_CAPABILITIES)
            .required_since(STATELESS),
        optional("io.modelcontextprotocol/clientInfo", IMPLEMENTATION),
        optional("io.modelcontextprotocol/logLevel", LEVEL),
    ]]),
)
.required_since(STATELESS)];
const RETRY: &[Member] =
    &[optional("inputResponses", Map(&OBJECT)), optional("requestState", Text)];
const URI: &[Member] = &[required("uri", Text)];

const RESULT: &[Member] =
    &[optional("resultType", Text).required_since(STATELESS), optional("_meta", OBJECT)];
const CACHED: &[Member] = &[
    optional("ttlMs", Count).required_since(STATELESS),
    optional("cacheScope", Word(&["public", "private"])).required_since(STATELESS),
];
const PAGE: &[Member] = &[optional("nextCursor", Text)];

pub const ERROR: Shape = Object(&[&[required("code", Integer), required("message", Text)]]);
/// The result of a call that goes on as a task, in the one revision that has tasks in its core.
pub const TASK_CREATED: Shape = Object(&[&[required("task", Object(&[TASK_ID, TASK]))], META]);
pub const ANY_OBJECT: Shape = Object(&[META]);

/// The shape of a request's or a notification's `params`.
pub fn params(method: &str) -> Shape {
    match method {
        "tools/call" => {
            const { Object(&[&[required("name", Text), optional("arguments", OBJECT)], REQUEST, RETRY]) }
        }
        "initialize" => {
            const {
                Object(&[
                    &[
                        required("protocolVersion", Text),
                        required("capabilities", CLIENT_CAPABILITIES),
                        required("clientInfo", IMPLEMENTATION),
                    ],
                    TRACKED,
                ])
            }
        }
        "server/discover" => Object(&[REQUEST]),
        "tools/list" | "prompts/list" | "resources/list" | "resources/templates/list" => {
            const { Object(&[&[optional("cursor", Text)], REQUEST]) }
        }
        "prompts/get" => {
            const {
                Object(&[
                    &[required("name", Text), optional("arguments", Map(&Text))],
                    REQUEST,
                    RETRY,
                ])
            }
        }
        "resources/read" => Object(&[URI, REQUEST, RETRY]),
        "resources/subscribe" | "resources/unsubscribe" | "notifications/resources/updated" => {
            Object(&[URI, TRACKED])
        }
        "subscriptions/listen" => {
            const { Object(&[&[required("notifications", OBJECT)], REQUEST]) }
        }
        "completion/complete" => Object(&[COMPLETION_REQUEST, REQUEST]),
        "logging/setLevel" => const { Object(&[&[required("level", LEVEL)], TRACKED]) },
        "tasks/get" | "tasks/result" | "tasks/cancel" => Object(&[TASK_ID]),
        "sampling/createMessage" => Object(&[SAMPLING, TRACKED]),
        "elicitation/create" => ELICITATION,
        "notifications/progress" => Object(&[PROGRESS, META]),
        "notifications/cancelled" => Object(&[CANCELLATION, META]),
        "notifications/message" => Object(&[LOG, META]),
        "notifications/tasks/status" => Object(&[TASK_ID, TASK, META]),
        _ => ANY_OBJECT,
    }
}

const COMPLETION_REQUEST: &[Member] = &[
    required(
        "ref",
        Tagged(&[
            Variant { tag: "ref/prompt", since: FIRST, shape: Object(&[NAMED]) },
            Variant { tag: "ref/resource", since: FIRST, shape: Object(&[URI]) },
        ]),
    ),
    required("argument", Object(&[&[required("name", Text), required("value", Text)]])),
    optional("context", Object(&[&[optional("arguments", Map(&Text))]])),
];
const PROGRESS: &[Member] = &[
    required("progressToken", Id),
    required("progress", Number),
    optional("total", Number),
    optional("message", Text),
];
const CANCELLATION: &[Member] = &[
    required("requestId", Id).until(TASKS),
    optional("requestId", Id).required_since(STATELESS),
    optional("reason", Text),
];
const LOG: &[Member] = &[required("level", LEVEL), required("data", Any), optional("logger", Text)];

const WELCOME: &[Member] =
    &[required("capabilities", SERVER_CAPABILITIES), optional("instructions", Text)];
const COMPLETION: Shape = Object(&[&[
    required("values", List(&Text)),
    optional("total", Integer),
    optional("hasMore", Boolean),
]]);
const PROMPT_MESSAGE: Shape = Object(&[&[required("role", ROLE), required("content", CONTENT)]]);
const ROOT: Shape = Object(&[URI, &[optional("name", Text)], META]);

/// The shape of the `result` with which a request is complete.
pub fn result(method: &str) -> Shape {
    match method {
        "tools/call" => Object(&[TOOL_OUTPUT, RESULT]),
        "initialize" => {
            const {
                Object(&[
                    &[required("protocolVersion", Text), required("serverInfo", IMPLEMENTATION)],
                    WELCOME,
                    META,
                ])
            }
        }
        "server/discover" => {
            const { Object(&[&[required("supportedVersions", List(&Text))], WELCOME, RESULT, CACHED]) }
        }
        "tools/list" => {
            const { Object(&[&[required("tools", List(&TOOL))], PAGE, RESULT, CACHED]) }
        }
        "prompts/list" => {
            const { Object(&[&[required("prompts", List(&PROMPT))], PAGE, RESULT, CACHED]) }
        }
        "resources/list" => {
            const { Object(&[&[required("resources", List(&RESOURCE))], PAGE, RESULT, CACHED]) }
        }
        "resources/templates/list" => {
            const { Object(&[&[required("resourceTemplates", List(&TEMPLATE))], PAGE, RESULT, CACHED]) }
        }
        "resources/read" => {
            const { Object(&[&[required("contents", List(&CONTENTS))], RESULT, CACHED]) }
        }
        "prompts/get" => {
            const {
                Object(&[
                    &[required("messages", List(&PROMPT_MESSAGE)), optional("description", Text)],
                    RESULT,
                ])
            }
        }
        "completion/complete" => const { Object(&[&[required("completion", COMPLETION)], RESULT]) },
        "tasks/get" => Object(&[TASK_ID, TASK, META]),
        "sampling/createMessage" => {
            const { Object(&[SAMPLED, &[required("model", Text), optional("stopReason", Text)], META]) }
        }
        "roots/list" => const { Object(&[&[required("roots", List(&ROOT))], META]) },
        "elicitation/create" => {
            const {
                Object(&[
                    &[
                        required("action", Word(&["accept", "decline", "cancel"])),
                        optional("content", OBJECT),
                    ],
                    META,
                ])
            }
        }
        _ => ANY_OBJECT,
    }
}
