package run

import (
	"net"
	"runtime"
	"slices"
	"strings"

	egressv1 "github.com/sendling/sendling/api/egress/v1"
)

// environment is a list of NAME=VALUE.
type environment []string

// foldName returns the form in which the system compares names.
func foldName(name string) string {
	if runtime.GOOS == "windows" {
		return strings.ToUpper(name)
	}
	return name
}

func (e environment) lookup(name string) (string, bool) {
	for _, variable := range e {
		if key, value, _ := strings.Cut(variable, "="); foldName(key) == foldName(name) {
			return value, true
		}
	}
	return "", false
}

func (e environment) expandHome(path string) string {
	if home, _ := e.lookup("HOME"); home != "" && (path == "~" || strings.HasPrefix(path, "~/")) {
		return home + path[1:]
	}
	return path
}

// with sets variables, and removes their spellings in other cases, which some clients read too.
func (e environment) with(value string, names ...string) environment {
	e = slices.DeleteFunc(slices.Clone(e), func(variable string) bool {
		key, _, _ := strings.Cut(variable, "=")
		return slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(name, key) })
	})
	for _, name := range names {
		if _, set := e.lookup(name); !set {
			e = append(e, name+"="+value)
		}
	}
	return e
}

// withProxy also overrides what npm's and pip's own files may say.
func (e environment) withProxy(url string, direct []string) environment {
	return e.with(url, "http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "npm_config_proxy", "npm_config_https_proxy", "PIP_PROXY").
		with(strings.Join(direct, ","), "no_proxy", "NO_PROXY", "npm_config_noproxy").
		with("1", "NODE_USE_ENV_PROXY")
}

func bundleVariables() []string {
	return []string{
		"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "npm_config_cafile",
		"AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	}
}

func (e environment) withBundle(path string) environment { return e.with(path, bundleVariables()...) }

// directHosts returns the names of loopback that the file does not list. Clients disagree on
// ports in NO_PROXY, and take a name there for those below it too.
func directHosts(file *egressv1.File) []string {
	return slices.DeleteFunc([]string{"localhost", "127.0.0.1", "::1"}, func(name string) bool {
		return slices.ContainsFunc(file.GetUpstreams(), func(u *egressv1.Upstream) bool {
			host, _, err := net.SplitHostPort(u.GetHost())
			if err != nil {
				host = strings.Trim(u.GetHost(), "[]")
			}
			if address := net.ParseIP(host); address != nil {
				host = address.String()
			}
			host = strings.TrimSuffix(strings.ToLower(host), ".")
			return host == name || strings.HasSuffix(host, "."+name)
		})
	})
}
