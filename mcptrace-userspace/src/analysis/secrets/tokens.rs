//! Secrets that their form gives away: providers' keys, signed tokens, passwords in URLs.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use regex::Regex;

use super::looks::{is_placeholder, is_random};
use super::secret::{Certainty, Secret};

/// A kind of token, the least number of characters after its prefix, and its prefixes.
const PROVIDERS: &[(&str, usize, &str)] = &[
    ("anthropic_api_key", 24, "sk-ant-"),
    ("atlassian_token", 40, "ATATT ATCTT"),
    ("aws_access_key_id", 16, "AKIA ASIA"),
    ("aws_bedrock_key", 40, "ABSK bedrock-api-key-"),
    ("databricks_token", 32, "dapi"),
    ("digitalocean_token", 32, "dop_v1_ doo_v1_ dor_v1_"),
    ("docker_token", 24, "dckr_pat_ dckr_oat_"),
    ("github_token", 30, "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_"),
    ("gitlab_token", 20, "glpat- gldt- glrt- glptt- gloas- glcbt- glagent-"),
    ("google_credential", 24, "AIza GOCSPX- ya29."),
    ("grafana_token", 32, "glsa_ glc_"),
    ("huggingface_token", 30, "hf_"),
    ("jwt", 24, "eyJ"),
    ("notion_token", 36, "ntn_ secret_"),
    ("npm_token", 36, "npm_"),
    ("openai_api_key", 24, "sk-"),
    ("pypi_token", 40, "pypi-"),
    ("sendgrid_key", 40, "SG."),
    ("sentry_token", 32, "sntrys_ sntryu_"),
    ("shopify_token", 32, "shpat_ shpca_ shppa_ shpss_"),
    ("slack_token", 20, "xoxb- xoxp- xoxa- xoxc- xoxe- xoxr- xoxs- xapp-"),
    ("stripe_key", 16, "sk_live_ sk_test_ rk_live_ rk_test_ whsec_"),
    ("supabase_key", 24, "sbp_ sb_secret_"),
    ("vault_token", 24, "hvs. hvb. hvr."),
    (
        "provider_key",
        24,
        "AGE-SECRET-KEY- CLOJARS_ HRKU- NRAK- PMAK- apify_api_ bb_live_ bkua_ cfat_ cfut_ csk- dp.ct. dp.pt. dp.sa. \
         dp.st. dt0c01. dtn_ e2b_ figd_ fm2_ fo1_ gsk_ lin_api_ lin_oauth_ lsv2_ napi_ nfp_ nvapi- ops_eyJ ory_at_ \
         ory_rt_ ory_st_ pcsk_ pdl_live_ phx_ polar_oat_ polar_pat_ pplx- pscale_pw_ pscale_tkn_ pul- pylf_ r8_ rpa_ \
         rubygems_ sgp_ signkey- sq0atp- sq0csp- sqa_ sqp_ squ_ tgp_v1_ tr_dev_ tr_pat_ tr_prod_ tskey- tvly- unkey_ \
         vca_ vck_ vcp_ wandb_v1_ xaat- xai- xau_",
    ),
];

/// Each prefix, with its row of [`PROVIDERS`].
static PREFIXES: LazyLock<(AhoCorasick, Vec<usize>)> = LazyLock::new(|| {
    let rows = PROVIDERS.iter().enumerate();
    let (rows, prefixes): (Vec<_>, Vec<_>) =
        rows.flat_map(|(row, it)| it.2.split_whitespace().map(move |prefix| (row, prefix))).unzip();
    let search = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(prefixes);
    (search.expect("the prefixes are few"), rows)
});

/// Secrets that what stands around them gives away. Each is its pattern's one group, which never holds a quote or a
/// backslash, so that masked JSON is still JSON.
const SETTINGS: &[(&str, &str)] = &[
    ("private_key", r#"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----([^"]{16,}?)(?:-----END|\z)"#),
    ("url_password", r#"://[^\s"'\\/:]*:([^\s"'\\/]+)@"#),
    ("url_token", r#"://([A-Za-z0-9_-]{20,})@"#),
    ("sql_password", r#"IDENTIFIED BY '([^"'\\]+)'"#),
    ("bearer_token", r"[Bb]earer +([A-Za-z0-9._~+/-]{12,}=*)"),
    (
        "command_password",
        r#"\b(?:curl|wget|https?) [^\n"]*?(?:-u|--user|--proxy-user|--auth)[ =]?'?[^\s"'\\:]*:([^\s"'\\]+)"#,
    ),
    (
        "command_password",
        r#"\b(?:(?:mysql|mariadb)[a-z-]* (?:[^\n"]*? )?-p|sshpass -p ?|redis-cli (?:[^\n"]*? )?-a |docker login (?:[^\n"]*? )?-p )'?([^\s"'\\]+)"#,
    ),
    (
        "webhook_url",
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([A-Za-z0-9/_-]{24,})",
    ),
    ("telegram_token", r"[0-9]{8,10}:(AA[A-Za-z0-9_-]{30,})"),
    // The form that most providers now use. Ids have it too, so it is masked and no more.
    ("token", r"\b([a-z][a-z0-9]{1,9}_(?:[a-z]{2,6}_)?[A-Za-z0-9]{32,})\b"),
];

static IN_SETTING: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let compile = |(_, pattern): &(_, &str)| {
        Regex::new(&pattern.replace(r"\b", r"(?-u:\b)").replace(r"\s", r" \t\r\n"))
    };
    SETTINGS.iter().map(compile).collect::<Result<_, _>>().expect("the patterns are valid")
});

/// Whether a text could hold any of these secrets. Most text cannot, and this is one quick pass.
pub fn is_possible(text: &str) -> bool {
    static SIGNS: LazyLock<Regex> = LazyLock::new(|| {
        let signs = r"PRIVATE KEY|IDENTIFIED BY|[Bb]earer |(?:curl|wget|https?|sshpass|redis-cli|login) |mysql|mariadb|://[!-.0-~]*@";
        Regex::new(&format!("(?-u){signs}|[A-Za-z0-9._-]{{20}}")).expect("the pattern is valid")
    });
    SIGNS.is_match(text)
}

pub fn find(text: &str) -> Vec<Secret> {
    let mut found = Vec::new();
    if !is_possible(text) {
        return found;
    }
    let mut at = 0;
    while let Some(prefix) = PREFIXES.0.find(aho_corasick::Input::new(text).range(at..)) {
        at = prefix.end();
        if starts_word(text, prefix.start()) {
            let (kind, least, _) = PROVIDERS[PREFIXES.1[prefix.pattern()]];
            let body = body(text, prefix.range(), kind);
            at += body.len();
            if body.len() >= least && is_token(kind, body) {
                let certainty = if body.contains("EXAMPLE") {
                    Certainty::Possible
                } else {
                    Certainty::Recognised
                };
                found.push(Secret::new(text, prefix.start()..at, kind, certainty));
            }
        }
    }
    for ((kind, _), pattern) in SETTINGS.iter().zip(&*IN_SETTING) {
        for value in pattern.captures_iter(text).filter_map(|groups| groups.get(1)) {
            let certainty = certainty(kind, value.as_str());
            found.extend(
                certainty.map(|certainty| Secret::new(text, value.range(), kind, certainty)),
            );
        }
    }
    found
}

/// Whether a word begins here. A terminal's colour code and a percent-escape end in a letter or digit of their own.
fn starts_word(text: &str, at: usize) -> bool {
    let before = &text.as_bytes()[at.saturating_sub(24)..at];
    match before {
        [.., b'%', _, _] => true,
        [code @ .., b'm' | b'K'] => {
            code.iter().rfind(|byte| !matches!(byte, b'0'..=b'9' | b';')) == Some(&b'[')
        }
        _ => before.last().is_none_or(|byte| !byte.is_ascii_alphanumeric()),
    }
}

/// The rest of the token that begins with `prefix`.
fn body<'a>(text: &'a str, prefix: Range<usize>, kind: &str) -> &'a str {
    let has_dots = kind == "jwt"
        || text[prefix.clone()].ends_with('.')
        || text[prefix.clone()].starts_with("gl");
    let is_base64 =
        matches!(kind, "aws_bedrock_key" | "atlassian_token" | "grafana_token" | "sentry_token");
    let belongs = |byte: &u8| match byte {
        b'.' => has_dots,
        b'+' | b'/' | b'=' => is_base64,
        _ => byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'),
    };
    let rest = &text[prefix.end..];
    rest[..rest.bytes().take_while(belongs).count()].trim_end_matches('.')
}

/// Tells a token from a name that begins like one, such as `npm_package_devDependencies_typescript`.
fn is_token(kind: &str, body: &str) -> bool {
    match kind {
        "jwt" => body.split('.').count() >= 3,
        "aws_access_key_id" => {
            body.len() == 16
                && body.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
        }
        // These prefixes can also follow a slash in the middle of an image's Base64.
        "aws_bedrock_key" | "atlassian_token" => body.len() < 4096 && is_random(&body[..40]),
        "databricks_token" => body.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'),
        _ => is_random(body),
    }
}

fn certainty(kind: &str, value: &str) -> Option<Certainty> {
    let has = |class: fn(char) -> bool| value.contains(class);
    match kind {
        "private_key" => Some(if value.split_whitespace().any(is_random) {
            Certainty::Recognised
        } else {
            Certainty::Possible
        }),
        "token" => (has(char::is_uppercase) && is_random(value)).then_some(Certainty::Possible),
        "url_token" if !is_random(value) => None,
        "bearer_token" if !is_random(value) => has(char::is_numeric).then_some(Certainty::Possible),
        _ if is_placeholder(value) => Some(Certainty::Possible),
        _ => Some(Certainty::Recognised),
    }
}
