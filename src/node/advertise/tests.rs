use super::{
    Choice::{First, Foreign, Only, Sure},
    *,
};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn ips(text: &str) -> Vec<IpAddr> {
    text.split_whitespace().map(ip).collect()
}

const SEVERAL: &str = "127.0.0.1 ::1 fe80::5 10.0.0.5 172.17.0.1 fdaa::5";

#[test]
fn the_route_to_the_seeds_decides_and_otherwise_the_only_address() {
    let v4 = "0.0.0.0";
    let v6 = "::";
    for (listen, routes, own, expected) in [
        (v4, vec!["", "172.17.0.1"], SEVERAL, Ok(Sure(ip("172.17.0.1")))),
        (v4, vec!["127.0.0.1", "10.0.0.5"], SEVERAL, Ok(Sure(ip("10.0.0.5")))),
        (v4, vec!["::1 127.0.0.1"], SEVERAL, Ok(Sure(ip("127.0.0.1")))),
        (v6, vec!["10.0.0.5 fdaa::5"], SEVERAL, Ok(Sure(ip("fdaa::5")))),
        (v6, vec!["10.0.0.5"], SEVERAL, Ok(Sure(ip("10.0.0.5")))),
        (v4, vec![""], "127.0.0.1 169.254.0.9 10.0.0.5 fdaa::5", Ok(Only(ip("10.0.0.5")))),
        (v4, vec![], SEVERAL, Ok(First(ip("10.0.0.5")))),
        (v4, vec![], "::1 127.0.0.1", Ok(Only(ip("127.0.0.1")))),
        (v4, vec!["127.0.0.1", ""], SEVERAL, Err("several, [10.0.0.5, 172.17.0.1]")),
        (v4, vec!["fdaa::5"], "127.0.0.1 fdaa::5", Err("none that a listener on 0.0.0.0")),
    ] {
        let routes: Vec<_> = routes.into_iter().map(ips).collect();
        agree(by_routes(ip(listen), &routes, &ips(own)), expected);
    }
}

#[test]
fn of_a_names_addresses_this_machines_is_taken() {
    for (name, listen, found, expected) in [
        ("all", "0.0.0.0", "10.0.0.4 fdaa::5 10.0.0.5", Ok(Sure(ip("10.0.0.5")))),
        ("all", "::", "10.0.0.5 fdaa::4 fdaa::5", Ok(Sure(ip("fdaa::5")))),
        ("a", "172.17.0.1", "10.0.0.5 172.17.0.1", Ok(Sure(ip("172.17.0.1")))),
        ("localhost", "0.0.0.0", "::1 127.0.0.1", Ok(Sure(ip("127.0.0.1")))),
        ("a", "0.0.0.0", "203.0.113.5 203.0.113.5", Ok(Foreign(ip("203.0.113.5")))),
        ("a", "0.0.0.0", "127.0.1.1", Err("a is [127.0.1.1], where others cannot")),
        ("a", "0.0.0.0", "fdaa::5", Err("a is [fdaa::5], where others cannot")),
        ("all", "0.0.0.0", "10.0.0.3 10.0.0.4", Err("none this node's")),
    ] {
        agree(by_name(name, ip(listen), &ips(found), &ips(SEVERAL)), expected);
    }
}

#[test]
fn the_setting_takes_an_address_or_a_name_with_or_without_a_port() {
    let mut config = Config::default();
    let address = |text| AdvertisedHost::Address(ip(text));
    for (text, expected) in [
        ("10.0.0.5", Some((address("10.0.0.5"), 7101))),
        ("10.0.0.5:9", Some((address("10.0.0.5"), 9))),
        ("fdaa::5", Some((address("fdaa::5"), 7101))),
        ("[fdaa::5]", Some((address("fdaa::5"), 7101))),
        ("[fdaa::5]:9", Some((address("fdaa::5"), 9))),
        (" a-0.shop ", Some((AdvertisedHost::Name("a-0.shop"), 7101))),
        ("a.internal:9", Some((AdvertisedHost::Name("a.internal"), 9))),
    ]
    .into_iter()
    .chain(["", "0.0.0.0", "[::]:9", "10.0.5", "7101", "a:99999", "http://a"].map(|it| (it, None)))
    {
        config.node.advertise = Some(text.into());
        assert_eq!(config.node.advertised().ok().flatten(), expected, "{text}");
    }
}

#[track_caller]
fn agree(found: Result<Choice, String>, expected: Result<Choice, &str>) {
    match (found, expected) {
        (Err(cause), Err(part)) => assert!(cause.contains(part), "{cause}"),
        (found, expected) => assert_eq!(found, expected.map_err(String::from)),
    }
}
