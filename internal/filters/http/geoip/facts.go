package geoip

import (
	"cmp"
	"slices"
	"strconv"

	maxmindv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/geoip_providers/maxmind/v3"
	"github.com/oschwald/maxminddb-golang/v2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
)

// fact is one thing that a database knows of an address, and the header that is to hold it.
type fact struct {
	header string
	read   reader
}

// reader returns "" for what a record does not say.
type reader func(record maxminddb.Result) (string, error)

// headerNames is either of the two messages that name the headers.
type headerNames interface {
	GetCountry() string
	GetCity() string
	GetRegion() string
	GetAsn() string
	GetAsnOrg() string
	GetIsp() string
	GetApplePrivateRelay() string
	GetAnon() string
	GetAnonVpn() string
	GetAnonHosting() string
	GetAnonTor() string
	GetAnonProxy() string
}

// compileDatabases returns those that some header needs.
func compileDatabases(ctx extension.Context, cfg *maxmindv3.MaxMindConfig) (used []*database) {
	common, at := cfg.GetCommonProviderConfig(), ctx.Scope.Field("common_provider_config")
	var names headerNames = common.GetGeoFieldKeys()
	anonymous := names.GetAnon()
	if old := common.GetGeoHeadersToAdd(); common.GetGeoFieldKeys() == nil {
		names, anonymous, at = old, cmp.Or(old.GetAnon(), old.GetIsAnon()), at.Field("geo_headers_to_add")
	} else {
		at = at.Field("geo_field_keys")
	}
	city, country := &database{kind: "city_db", path: cfg.GetCityDbPath()}, &database{kind: "country_db", path: cfg.GetCountryDbPath()}
	asn, isp := &database{kind: "asn_db", path: cfg.GetAsnDbPath()}, &database{kind: "isp_db", path: cfg.GetIspDbPath()}
	anon := &database{kind: "anon_db", path: cfg.GetAnonDbPath()}

	// want has the first of sources that is configured fill a header.
	want := func(field, header string, read reader, sources ...*database) {
		if header == "" {
			return
		}
		if header = compile.HeaderName(at.Field(field), header); codec.IsFramingField(header) {
			at.Field(field).Failf("name another header", "the proxy writes %s itself", header)
		}
		i := slices.IndexFunc(sources, func(db *database) bool { return db.path != "" })
		if i < 0 {
			at.Field(field).Fail("no database that knows this is given", "set "+sources[0].kind+"_path")
			return
		}
		if sources[i].facts = append(sources[i].facts, fact{header, read}); len(sources[i].facts) == 1 {
			sources[i].compile(ctx)
			used = append(used, sources[i])
		}
	}
	want("country", names.GetCountry(), text("country", "iso_code"), country, city)
	want("city", names.GetCity(), text("city", "names", "en"), city)
	want("region", names.GetRegion(), text("subdivisions", 0, "iso_code"), city)
	want("asn", names.GetAsn(), systemNumber, asn, isp)
	want("asn_org", names.GetAsnOrg(), text("autonomous_system_organization"), asn, isp)
	want("isp", names.GetIsp(), text("isp"), isp)
	want("apple_private_relay", names.GetApplePrivateRelay(), isPrivateRelay, isp)
	want("anon", anonymous, flag("is_anonymous"), anon)
	want("anon_vpn", names.GetAnonVpn(), flag("is_anonymous_vpn"), anon)
	want("anon_hosting", names.GetAnonHosting(), flag("is_hosting_provider"), anon)
	want("anon_tor", names.GetAnonTor(), flag("is_tor_exit_node"), anon)
	want("anon_proxy", names.GetAnonProxy(), flag("is_public_proxy"), anon)
	return used
}

// text takes keys and indices, as the library does.
func text(path ...any) reader {
	return func(record maxminddb.Result) (found string, err error) {
		err = record.DecodePath(&found, path...)
		return found, err
	}
}

func flag(key string) reader {
	return func(record maxminddb.Result) (string, error) {
		var found *bool
		if err := record.DecodePath(&found, key); err != nil || found == nil {
			return "", err
		}
		return strconv.FormatBool(*found), nil
	}
}

func systemNumber(record maxminddb.Result) (string, error) {
	var number uint64
	if err := record.DecodePath(&number, "autonomous_system_number"); err != nil || number == 0 {
		return "", err
	}
	return strconv.FormatUint(number, 10), nil
}

func isPrivateRelay(record maxminddb.Result) (string, error) {
	var isp string
	err := record.DecodePath(&isp, "isp")
	return strconv.FormatBool(isp == "iCloud Private Relay"), err
}
