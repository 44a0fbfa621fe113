use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const MASKER: Masker = Masker { reveal: false };

fn github_token() -> String {
    format!("ghp_{}", "a1B2c3D4e".repeat(4))
}

#[test]
fn values_under_telling_keys_are_masked() {
    for (text, masked) in [
        (r#"{"password":"p\"w","n":1}"#, r#"{"password":"[masked]","n":1}"#),
        (r#"{"passcode": 1234}"#, r#"{"passcode": "[masked]"}"#),
        (r#"x","apiKey":"ab"#, r#"x","apiKey":"[masked]"#),
        (
            r#""{\u0022token\u0022:\u0022a\/b\u0022}""#,
            r#""{\u0022token\u0022:\u0022[masked]\u0022}""#,
        ),
        (r#"{"name":"DB_PASS","value":"pw"}"#, r#"{"name":"DB_PASS","value":"[masked]"}"#),
        (r#"["--token","pw"]"#, r#"["--token","[masked]"]"#),
        ("{'secret': 'a b'}", "{'secret': '[masked]'}"),
        ("mysql --password pw db", "mysql --password [masked] db"),
        ("/cb?access_token=pw&page=2", "/cb?access_token=[masked]&page=2"),
        ("Authorization: Basic cHc=\nHost: a", "Authorization: [masked]\nHost: a"),
        ("postgres://app:pw@db/x", "postgres://app:[masked]@db/x"),
    ] {
        assert_eq!(MASKER.text(text), masked);
        assert_eq!(Masker { reveal: true }.text(text), text);
    }
}

#[test]
fn ordinary_text_is_left_alone() {
    for text in [
        r#"{"_meta":{"progressToken":"f3a9c0d1e4b5a6978aa1"},"maxTokens":100,"nextPageToken":"b"}"#,
        r#"{"properties":{"password":{"type":"string"}},"required":["password","user"]}"#,
        r#"{"prompt":"Enter a password: ","next":"x","bypass":"on","PWD":"/srv"}"#,
        r#"{"token":"${GITHUB_TOKEN}","secret":"","id":"550e8400-e29b-41d4-a716-446655440000"}"#,
        "Mind the token: it expires daily. Reset your password here.",
    ] {
        assert_eq!(MASKER.text(text), text);
    }
}

/// The most certain secret in a text, when the text is a tool's result.
fn certainty_in_result(text: &str) -> Option<Certainty> {
    find(&json!({"text": text}).to_string()).iter().map(|secret| secret.certainty).max()
}

#[test]
fn credentials_are_masked_and_reported_in_any_syntax() {
    let mut random = fastrand::Rng::with_seed(7);
    for text in [
        "RAILS_SECRET_KEY_BASE=@\nPORT=80",
        "export ADMIN_PASSWORD_PROD=@",
        "MYSQL_PWD=x&y;@\n",
        "SMTP_PASSWORD=two words @ # the mailer",
        "spring.datasource.password: -@",
        "STRIPE_KEY=@",
        "ASYNC_TOKEN=@",
        "deploy -token @ --now",
        "deploy --client-secret=-@",
        r#"{"smtpPass":"@"}"#,
        r#"{"Cookie":["theme=dark","sid=@"]}"#,
        r#"[["Authorization","Token @"]]"#,
        r#"{"apiKey":{"value":"@"}}"#,
        r#"{"auths":{"r.example":{"auth":"@"}}}"#,
        "login(user, passwd=r'@')",
        "$config['secret'] = '@';",
        "api_key: str = \"@\"",
        "token := `@`",
        ":password => \"@\"",
        "headers.set('X-Api-Key', '@')",
        "env:\n  - name: API_TOKEN\n    value: \"@\"",
        "password: |\n  @\n",
        "<ClientSecret>@</ClientSecret>",
        r#"<add key="ApiKey" value="@"/>"#,
        "machine a.example login me password @",
        "Server=db;Password=@;Encrypt=true",
        "https://b.example/f?se=2030&sig=@&sp=r",
        "curl -s --user me:@ https://a.example",
        "mysql -u root -p@ shop",
        "\u{1b}[1;31mglpat-@\u{1b}[0m",
        "next=%22sk-@",
        "APP_SECRET=two @",
        "\u{1b}[34mpassword\u{1b}[0m=\u{1b}[32m@\u{1b}[0m",
        "const TOKEN: &str = \"@\";",
        "client.setPassword(\"@\")",
        "<password><![CDATA[@]]></password>",
        "| api_key | @ |",
        "CREATE USER a IDENTIFIED BY '@';",
    ] {
        for _ in 0..20 {
            let value: String = std::iter::repeat_with(|| random.alphanumeric()).take(36).collect();
            let text = text.replace('@', &value);
            for text in [json!({"text": text}).to_string(), text.clone()] {
                assert!(!MASKER.text(&text).contains(&value[24..]), "{text}");
            }
            assert!(certainty_in_result(&text) >= Some(Certainty::Probable), "{text}");
        }
    }
}

#[test]
fn code_prose_and_examples_are_not_reported() {
    for text in [
        "parse error: unexpected token: IDENTIFIER",
        "const token = await session.getAccessToken();",
        "self.password = password",
        "connect(user=user, password=settings.DB_PASSWORD)",
        "  password: string;",
        "def login(self, password=None):",
        "password = getpass('Password: ')",
        "private_key = ed25519.Ed25519PrivateKey.generate()",
        "use the --password option, or socks://<user>:<password>@proxy",
        "secret = base64.b64decode(data)",
        "grep: /etc/passwd: No such file or directory",
        r#"{"tough-cookie":"~4.1.3","js-token":"1.0.0"}"#,
        r#"{"pad_token":"[PAD]","token_type":"Bearer","token_endpoint":"https://a.example/oauth2/v1"}"#,
        r#"{"password":"Enter your password","confirmPassword":"Passwort bestätigen"}"#,
        r#"{"api_key":"YOUR_API_KEY","credentials":"same-origin"}"#,
        "Authorization: Bearer $ACCESS_TOKEN",
        "API_KEY=sk-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx",
        "DB_PASSWORD={{ vault_password }}",
        "postgres://user:password@localhost/db",
        "npm_package_devDependencies_typescript_eslint_parser=8",
        "risk-assessment-for-the-third-quarter-of-2026",
        r#"{"cacheKey":"9f86d081884c7d659a2feaa0c55ad015","key":"PROJ-1234"}"#,
    ] {
        assert!(certainty_in_result(text) < Some(Certainty::Probable), "{text}");
    }
}

#[test]
fn a_long_value_is_masked_to_its_end() {
    let value = "a1B2c3D4e".repeat(200);
    for key in ["token", "sig"] {
        assert_eq!(MASKER.text(&format!("?{key}={value}&n=1")), format!("?{key}=[masked]&n=1"));
    }
}

#[test]
fn a_cut_never_shows_the_start_of_a_secret() {
    let key = format!(
        "-----BEGIN {0} KEY-----\\n{1}\\n-----END {0} KEY-----",
        "PRIVATE",
        "a1B2c3D4e".repeat(2000)
    );
    for secret in [github_token(), key] {
        let text = format!(r#"{{"note":"한\n{secret}"}}"#);
        for length in 0..80 {
            let shown = MASKER.excerpt(text.as_bytes(), length);
            assert!(!shown.contains("a1"), "{shown}");
        }
    }
    assert_eq!(MASKER.excerpt(b"ab\xffcd", 7), "ab\\xffc…");
    assert_eq!(MASKER.excerpt("한글한".as_bytes(), 2), "한글…");
}

#[test]
fn a_flag_masks_the_next_word() {
    let words = ["serve", "--api-key", "pw", "--token=pw", "dir"].map(String::from);
    assert_eq!(
        MASKER.command(&words),
        ["serve", "--api-key", "[masked]", "--token=[masked]", "dir"]
    );
}

fn awkward_text() -> impl Strategy<Value = String> {
    let pieces = [
        "password",
        "token",
        "--token",
        "\"",
        "'",
        "\\",
        ":",
        "=",
        " ",
        ",",
        "\n",
        "é",
        "[",
        ">",
        "value",
        "`",
        "12",
        "u0022",
        "a://b:c@d",
        "\u{1}",
    ];
    prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..12)
        .prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(crate::protocol::cases::seeded(2000))]

    #[test]
    fn nested_json_stays_json_and_loses_its_secrets(text in awkward_text(), layers in 0..4) {
        let mut value = json!({"a": text, text.clone(): [text, 7], "password": "hunter2", "passcode": 424242, "b": format!("{text}\n{}", github_token())});
        for _ in 0..layers {
            value = json!({"text": value.to_string()});
        }
        let masked = MASKER.text(&value.to_string()).into_owned();
        prop_assert!(["hunter2", "424242", "a1B2"].iter().all(|secret| !masked.contains(secret)), "{masked}");
        prop_assert!(serde_json::from_str::<Value>(&masked).is_ok(), "{masked}");
    }
}
