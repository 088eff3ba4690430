package e2e

import (
	"bytes"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/maxmind/mmdbwriter"
	"github.com/maxmind/mmdbwriter/mmdbtype"
)

// geoipDatabase returns a database of one record, for 192.0.2.0/24, as MaxMind's own writer makes it.
func geoipDatabase(t *testing.T, record mmdbtype.Map) string {
	tree := must(mmdbwriter.New(mmdbwriter.Options{DatabaseType: "Test", IPVersion: 4, IncludeReservedNetworks: true}))(t)
	if err := tree.Insert(&net.IPNet{IP: net.IP{192, 0, 2, 0}, Mask: net.CIDRMask(24, 32)}, record); err != nil {
		t.Fatal(err)
	}
	var file bytes.Buffer
	must(tree.WriteTo(&file))(t)
	return writeFile(t, "test.mmdb", file.String())
}

func TestGeoIP(t *testing.T) {
	t.Parallel()
	type text = mmdbtype.String
	code := func(iso text) mmdbtype.Map { return mmdbtype.Map{"iso_code": iso} }
	city := geoipDatabase(t, mmdbtype.Map{
		"country": code("SE"), "subdivisions": mmdbtype.Slice{code("E"), code("X")}, "city": mmdbtype.Map{"names": mmdbtype.Map{"en": text("Linköping")}},
	})
	country := geoipDatabase(t, mmdbtype.Map{"country": code("NO")})
	asn := geoipDatabase(t, mmdbtype.Map{"autonomous_system_number": mmdbtype.Uint32(64500), "autonomous_system_organization": text("Example")})
	isp := geoipDatabase(t, mmdbtype.Map{"autonomous_system_number": mmdbtype.Uint32(64501), "isp": text("iCloud Private Relay")})
	yes := mmdbtype.Bool(true)
	anon := geoipDatabase(t, mmdbtype.Map{"is_anonymous": yes, "is_anonymous_vpn": yes, "is_hosting_provider": !yes, "is_tor_exit_node": yes, "is_public_proxy": !yes})
	locating := func(name, source string, provider ...string) listener {
		return listener{name: name, filters: []string{extension("geoip", "filters.http.geoip.v3.Geoip", source,
			"provider: "+extension("maxmind", "geoip_providers.maxmind.v3.MaxMindConfig", provider...))}}
	}
	u := startUpstream(t, nil)
	p := startProxy(t, bootstrap{listeners: []listener{
		locating("in", "", "city_db_path: "+city, "asn_db_path: "+asn, "isp_db_path: "+isp, "anon_db_path: "+anon,
			`common_provider_config: {geo_field_keys: {country: country, city: city, region: region, asn: asn, asn_org: org, isp: isp,
				apple_private_relay: relay, anon: anon, anon_vpn: vpn, anon_hosting: hosting, anon_tor: tor, anon_proxy: proxy}}`),
		locating("hops", "xff_config: {xff_num_trusted_hops: 1}", "city_db_path: "+city, "isp_db_path: "+isp, "anon_db_path: "+anon,
			"common_provider_config: {geo_headers_to_add: {country: country, asn: asn, is_anon: anon}}"),
		locating("custom", "custom_header_config: {header_name: x-real-ip}", "city_db_path: "+city, "country_db_path: "+country,
			"common_provider_config: {geo_field_keys: {country: country}}"),
	}, clusters: []cluster{u.cluster(h1)}}.String())
	check := func(listener, header, address string, pairs ...string) {
		t.Helper()
		newClient(t, p.address(listener), h1, nil).get("/", header, address, "Country", "forged").want(t, 200, "ok")
		for pair := range slices.Chunk(pairs, 2) {
			wantEqual(t, listener+": "+pair[0]+" of "+address, u.last(t).Header.Get(pair[0]), pair[1])
		}
	}
	const forwarded = "X-Forwarded-For"
	check("in", forwarded, "192.0.2.1", "country", "SE", "city", "Linköping", "region", "E", "asn", "64500", "org", "Example",
		"isp", "iCloud Private Relay", "relay", "true", "anon", "true", "vpn", "true", "hosting", "false", "tor", "true", "proxy", "false")
	check("in", forwarded, "198.51.100.1", "country", "", "anon", "")
	check("in", forwarded, "2001:db8::1", "country", "")
	wantEqual(t, "lookups and hits", [2]int{p.stat("http.in.maxmind.city_db.total"), p.stat("http.in.maxmind.city_db.hit")}, [2]int{3, 1})
	check("hops", forwarded, "192.0.2.1, 198.51.100.1", "country", "SE", "asn", "64501", "anon", "true")
	check("custom", "X-Real-IP", "192.0.2.1", "country", "NO")
	check("custom", "X-Real-IP", "nobody", "country", "")

	custom := newClient(t, p.address("custom"), h1, nil)
	replace := func(file, counter string) {
		if err := os.Rename(file, country); err != nil {
			t.Fatal(err)
		}
		eventually(t, counter, func() bool {
			custom.get("/")
			return p.stat("http.custom.maxmind.country_db."+counter) == 1
		})
	}
	replace(writeFile(t, "broken.mmdb", "broken"), "db_reload_error")
	check("custom", "X-Real-IP", "192.0.2.1", "country", "NO")
	replace(geoipDatabase(t, mmdbtype.Map{"country": code("DK")}), "db_reload_success")
	check("custom", "X-Real-IP", "192.0.2.1", "country", "DK")

	if err := os.Truncate(country, 0); err != nil {
		t.Fatal(err)
	}
	custom.get("/", "X-Real-IP", "192.0.2.1").want(t, 503, "")
}
