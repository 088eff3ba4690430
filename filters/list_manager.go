package filters

import (
	"github.com/sendling/sendling/internal/extension"
)

func managerList() []extension.Extension {
	return []extension.Extension{}
}
